"""Knows the general libraries, whose objects a model holds as data or as tools, not as parts.

Registering such a class would change how its instances pickle and flatten in the whole process, so
`classes` keeps them opaque unless the user names one. An opaque object is a static value.
"""

import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

_PACKAGES = frozenset(
    """
    PIL astropy astroquery awkward bokeh cartopy cupy dask dateutil distributed emcee fitsio fsspec
    geopandas h5netcdf h5py healpy matplotlib mpi4py mpl_toolkits mpmath netCDF4 networkx numba
    pandas pint plotly polars pyarrow pyproj pytz quantities rasterio requests rich seaborn shapely
    skimage sklearn sparse scipy sqlalchemy statsmodels sympy tables tensorflow torch tqdm unyt
    xarray zarr
    """.split()  # noqa: SIM905 - A list would take a line for each name.
)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_general(cls: type) -> bool:
    return package_of(cls) in _PACKAGES


def _checksum(column: Any) -> Hashable:
    """Only numbers and dates count, since reading other columns would copy each of their cells."""
    if getattr(column.dtype, "kind", "O") in "OTV":
        return len(column)
    array = np.asarray(column)
    if array.dtype.hasobject:  # pandas gives this for numbers of which some are missing.
        return repr(array.tolist())
    mask = np.ma.getmask(column) if isinstance(column, np.ma.MaskedArray) else np.False_
    checksums = (zlib.crc32(np.ravel(each).view(np.uint8).data) for each in (array, mask))
    return array.shape, *checksums, str(getattr(column, "_unit", ""))


def fingerprint(value: Any) -> Hashable:
    """What a static value's identity or `==` would miss, or None if we know of nothing.

    People edit tables in place, and Pint takes 1 km for 1000 m. Compiled code must notice both.
    """
    cls = type(value)
    names = {(package_of(base), base.__name__) for base in cls.__mro__}
    if names & {("pandas", "DataFrame"), ("astropy", "Table")}:
        columns = ((str(name), column) for name, column in value.items())
        return tuple((name, _checksum(each)) for name, each in columns if hasattr(each, "dtype"))
    if ("pandas", "Series") in names:
        return _checksum(value)
    if ("pint", "PlainQuantity") in names:
        return str(value.units), zlib.crc32(np.asarray(value.magnitude).tobytes())
    return None
