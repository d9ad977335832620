"""Fit a shapelet model to a picture of a galaxy.

With no argument, the galaxy is a spiral in the Hubble eXtreme Deep Field (NASA, public domain), as
scikit-image ships it. The model goes to shapelet_fit.json in the current folder, and the plot to
shapelet_fit.png.
"""

import argparse
import math

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import skimage
from tqdm import trange

import sapwood as sw

SPIRAL = np.s_[370:430, 93:153]  # where it is in the deep field
HIGHEST_ORDER = 24
LONGEST_SIDE = 72  # pixels; larger pictures are shrunk


def gauss_hermite(highest, x):
    """The Gauss-Hermite functions of order 0 to `highest`, along a new first axis."""

    def next_order(pair, n):
        before, last = pair
        return (last, jnp.sqrt(2 / n) * x * last - jnp.sqrt(1 - 1 / n) * before), last

    first = jnp.zeros_like(x), jnp.exp(-(x**2) / 2)
    return jax.lax.scan(next_order, first, jnp.arange(1, highest + 2))[1]


class Shapelet:
    def __init__(self, n: int, m: int, amplitude: float = 0.0):
        self.n, self.m, self.amplitude = n, m, amplitude

    def image(self, along, across):
        return self.amplitude * along[self.n] * across[self.m]


class Ellipse:
    """Lengths are in halves of the picture's longer side, from its middle."""

    def __init__(self, centre=(0.0, 0.0), log_radii=(-1.5, -1.5), angle=0.0):
        self.centre, self.log_radii, self.angle = centre, log_radii, angle

    def coordinates(self, x, y):
        x, y = x - self.centre[0], y - self.centre[1]
        cos, sin = jnp.cos(self.angle), jnp.sin(self.angle)
        major, minor = (jnp.exp(radius) for radius in self.log_radii)
        return (cos * x + sin * y) / major, (cos * y - sin * x) / minor


class Galaxy:
    def __init__(self, ellipse, shapelets):
        self.ellipse, self.shapelets = ellipse, shapelets

    def image(self, x, y):
        highest = max(max(s.n, s.m) for s in self.shapelets)  # ints stay concrete under jit
        zoom = (highest + 1) ** (1 / 3)  # Higher orders reach further, so they can be finer.
        along, across = (gauss_hermite(highest, zoom * u) for u in self.ellipse.coordinates(x, y))
        # The shapelets differ only in their numbers, so JAX compiles one for all of them.
        return sw.sum_parts(lambda s: s.image(along, across), self.shapelets)


@sw.dataclass(frozen=True)
class Scene:
    galaxy: Galaxy
    sky: float
    shape: tuple[int, int] = sw.field(static=True)

    def image(self):
        y, x = ((np.arange(n) - (n - 1) / 2) / (max(self.shape) / 2) for n in self.shape)
        return self.galaxy.image(*np.meshgrid(x, y)) + self.sky


def residual(scene, data):
    """The root mean square of the difference, over the pixels that are not NaN."""
    difference = scene.image() - np.nan_to_num(data)
    return jnp.sqrt(jnp.mean(difference**2, where=~np.isnan(data)))


def find_galaxy(data, tries):
    """The best of many single Gaussians at random places, sizes and angles, and its residual."""
    random = np.random.default_rng(0)
    sky, scenes = float(np.nanmedian(data)), []
    for _ in range(tries):
        ellipse = Ellipse(
            centre=tuple(random.uniform(-0.4, 0.4, 2)),
            log_radii=tuple(random.uniform(-2.5, -1.0, 2)),
            angle=random.uniform(0, np.pi),
        )
        galaxy = Galaxy(ellipse, [Shapelet(0, 0, amplitude=0.5)])
        scenes.append(Scene(galaxy, sky, shape=data.shape))
    sw.register_model(scenes[0])
    scores = np.array(jax.jit(jax.vmap(lambda scene: residual(scene, data)))(sw.stack(scenes)))
    return scenes[scores.argmin()], scores.min()


def with_orders_up_to(highest, scene):
    orders = [(n, m) for n in range(highest + 1) for m in range(highest + 1 - n)]
    shapelets = scene.galaxy.shapelets + [Shapelet(n, m) for n, m in orders[1:]]
    return sw.update(scene, {"galaxy.shapelets": shapelets})


def refine(scene, data, steps, fixed=()):
    """The scene that Adam arrives at, and its residual."""
    parameters = sw.Parameters(scene, fixed=fixed)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    @jax.jit
    def step(vector, state):
        score, slopes = jax.value_and_grad(lambda v: residual(parameters.unravel(v), data))(vector)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(vector, updates), state, score

    vector = jnp.asarray(parameters.ravel())
    state = optimizer.init(vector)
    for _ in trange(steps, desc=f"fitting {parameters.size} parameters"):
        vector, state, score = jax.block_until_ready(step(vector, state))
    return parameters.unravel(np.asarray(vector)), score


def first_scene(data, start_from):
    """A scene with all its shapelets: the best random start, and over that any values of a file."""
    guess, score = find_galaxy(data, tries=256)
    scene = with_orders_up_to(HIGHEST_ORDER, guess)
    if not start_from:
        return scene, f"{score:.4f} (best of 256 starts)"
    # A saved fit brings its own picture's shape, which need not be this one's.
    scene = sw.update(sw.load(start_from, like=scene, missing="keep"), {"shape": data.shape})
    return scene, f"{sw.jit(lambda s: residual(s, data))(scene):.4f} (from {start_from})"


def fit(scene, data):
    first, *others = scene.galaxy.shapelets
    if not any(shapelet.amplitude for shapelet in others):  # An earlier fit has its ellipse.
        # One Gaussian gives the ellipse. It is then held, as the shapelets could mimic any other.
        gaussian, _ = refine(sw.update(scene, {"galaxy.shapelets": [first]}), data, steps=300)
        scene = with_orders_up_to(HIGHEST_ORDER, gaussian)
    return refine(scene, data, steps=300, fixed="galaxy.ellipse")


def load(path):
    """A grey picture with values from about 0 to 1, in which missing and hot pixels are NaN."""
    picture = skimage.io.imread(path) if path else skimage.data.hubble_deep_field()[SPIRAL]
    picture = np.ma.masked_invalid(picture.astype(float))
    if picture.ndim == 3:  # colour or grey, either perhaps with an alpha channel
        picture = picture[..., : 3 if picture.shape[-1] >= 3 else 1].mean(axis=-1)
    if picture.ndim != 2 or min(picture.shape) < 2 or not picture.count():
        raise ValueError("it is not one picture with finite pixels")
    # A median over neighbours ignores a hot pixel, so it sets the scale and shows which are hot.
    smooth = skimage.filters.median(picture.filled(np.ma.median(picture)))
    if not np.ptp(smooth) > 0:
        raise ValueError("it is blank, apart from single pixels")
    picture = np.ma.masked_where(abs(picture - smooth) > np.ptp(smooth), picture)
    return shrink(((picture - smooth.min()) / np.ptp(smooth)).filled(np.nan))


def shrink(picture):
    def mean_of_known(blocks, axis):
        return np.ma.masked_invalid(blocks).mean(axis).filled(np.nan)

    factor = math.ceil(max(picture.shape) / LONGEST_SIDE)
    return skimage.measure.block_reduce(picture, factor, mean_of_known, cval=np.nan)


def plot(data, model, path):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    panels = {"data": data, "model": model, "residual": data - model}
    for axis, (title, image) in zip(axes, panels.items(), strict=True):
        colours, low, high = ("RdBu_r", -0.3, 0.3) if title == "residual" else ("magma", 0, 1)
        figure.colorbar(axis.imshow(image, cmap=colours, vmin=low, vmax=high))
        axis.set(title=title, xticks=[], yticks=[], facecolor="grey")  # NaN pixels show as grey
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a picture with one galaxy near its middle")
    parser.add_argument(
        "--start",
        metavar="FILE",
        help="a saved fit, or starting values in TOML or JSON, such as galaxy.ellipse.angle = 0.5",
    )
    options = parser.parse_args()
    try:
        data = load(options.image)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.image}: {str(error).splitlines()[0]}")
    try:
        start, score = first_scene(data, options.start)
    except (OSError, sw.SapwoodError) as error:
        parser.error(str(error))
    print(f"sapwood backend: {sw.backend}; pixels left out: {np.isnan(data).sum()} of {data.size}")
    print(f"residual before: {score}")

    fitted, score = fit(start, data)
    sw.save("shapelet_fit.json", fitted)
    print(f"residual after:  {score:.4f} ({len(fitted.galaxy.shapelets)} shapelets)")
    for name in sw.paths(fitted, "galaxy.ellipse"):
        print(f"{name:<28}{sw.get(fitted, name):7.3f}")
    plot(data, sw.jit(Scene.image)(fitted), "shapelet_fit.png")
    print("saved shapelet_fit.json and shapelet_fit.png")


if __name__ == "__main__":
    main()
