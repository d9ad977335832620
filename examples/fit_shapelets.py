"""Fit a shapelet model to a picture of a galaxy.

With no argument, the galaxy is a spiral in the Hubble eXtreme Deep Field (NASA, public domain), as
scikit-image ships it. The result goes to shapelet_fit.png in the current folder.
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
HIGHEST_ORDER = 9
LONGEST_SIDE = 72  # pixels; larger pictures are shrunk


def gauss_hermite(highest, x):
    """The Gauss-Hermite functions of order 0 to `highest`, which must be a Python int."""
    series = [0.0, jnp.exp(-(x**2) / 2)]
    for n in range(1, highest + 1):
        series.append(math.sqrt(2 / n) * x * series[-1] - math.sqrt(1 - 1 / n) * series[-2])
    return series[1:]


class Shapelet:
    def __init__(self, n: int, m: int, amplitude: float = 0.0):
        self.n, self.m, self.amplitude = n, m, amplitude


class Ellipse:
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
        along, across = (gauss_hermite(highest, u) for u in self.ellipse.coordinates(x, y))
        return sum(s.amplitude * along[s.n] * across[s.m] for s in self.shapelets)


@sw.dataclass(frozen=True)
class Scene:
    galaxy: Galaxy
    sky: float
    shape: tuple[int, int] = sw.field(static=True)

    def image(self):
        y, x = ((jnp.arange(n) - (n - 1) / 2) / (max(self.shape) / 2) for n in self.shape)
        return self.galaxy.image(*jnp.meshgrid(x, y)) + self.sky


def first_guess(data):
    orders = [(n, m) for n in range(HIGHEST_ORDER + 1) for m in range(HIGHEST_ORDER + 1 - n)]
    shapelets = [Shapelet(n, m, 0.5 if n == m == 0 else 0.0) for n, m in orders]
    return Scene(Galaxy(Ellipse(), shapelets), sky=float(np.median(data)), shape=data.shape)


def scatter(scene, count):
    """Copies of the scene, with the galaxy at random places, sizes and angles."""
    random = np.random.default_rng(0)
    ellipses = (
        Ellipse(
            centre=tuple(random.uniform(-0.4, 0.4, 2)),
            log_radii=tuple(random.uniform(-2.5, -1.0, 2)),
            angle=random.uniform(0, np.pi),
        )
        for _ in range(count)
    )
    return [sw.update(scene, {"galaxy.ellipse": ellipse}) for ellipse in ellipses]


def residual(scene, data):
    return jnp.sqrt(jnp.mean((scene.image() - data) ** 2))


def refine(scene, data, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    @jax.jit
    def step(scene, state):
        updates, state = optimizer.update(jax.grad(residual)(scene, data), state)
        return optax.apply_updates(scene, updates), state

    scene = jax.tree.map(jnp.float32, scene)
    state = optimizer.init(scene)
    for _ in trange(steps, desc="refining"):
        scene, state = jax.block_until_ready(step(scene, state))
    return scene


def load(path):
    """A grey picture with values from 0 to 1."""
    picture = skimage.io.imread(path) if path else skimage.data.hubble_deep_field()[SPIRAL]
    picture = skimage.img_as_float32(picture)
    if picture.ndim == 3:  # colour or grey, either perhaps with an alpha channel
        picture = picture[..., : 3 if picture.shape[-1] >= 3 else 1].mean(axis=-1)
    if picture.ndim != 2 or min(picture.shape) < 2 or not np.ptp(picture) > 0:
        raise ValueError("it is not one picture with finite, varying pixels")
    if max(picture.shape) > LONGEST_SIDE:
        picture = skimage.transform.rescale(picture, LONGEST_SIDE / max(picture.shape))
    return (picture - picture.min()) / np.ptp(picture)


def plot(data, model, path):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    panels = {"data": data, "model": model, "residual": data - model}
    for axis, (title, image) in zip(axes, panels.items(), strict=True):
        colours, low, high = ("RdBu_r", -0.3, 0.3) if title == "residual" else ("magma", 0, 1)
        figure.colorbar(axis.imshow(image, cmap=colours, vmin=low, vmax=high))
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a picture with one galaxy near its middle")
    path = parser.parse_args().image
    try:
        data = load(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {str(error).splitlines()[0]}")

    scene = sw.register_model(first_guess(data))
    print(f"sapwood backend: {sw.backend}; {len(sw.paths(scene))} parameters")

    starts = scatter(scene, 256)
    scores = jax.vmap(jax.jit(residual), in_axes=(0, None))(sw.stack(starts), data)
    print(f"residual before: {scores.min():.4f} (best of {len(starts)} starts)")

    fitted = refine(starts[scores.argmin()], data, steps=1000)
    print(f"residual after:  {residual(fitted, data):.4f}")
    plot(data, fitted.image(), "shapelet_fit.png")
    print("saved shapelet_fit.png")


if __name__ == "__main__":
    main()
