"""The built-in shapes, one per module. All implement the interface in ``base``.

Examples
--------
>>> sp.shapes.Shell(dims=2).name
'shell'
"""

from shapeprobe.shapes.arcs import Arcs
from shapeprobe.shapes.band import Band
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.circle import Circle
from shapeprobe.shapes.class_ring import ClassRing
from shapeprobe.shapes.fitted import FittedShape
from shapeprobe.shapes.gated import Gated
from shapeprobe.shapes.levels import Levels
from shapeprobe.shapes.linear import Linear, Plane
from shapeprobe.shapes.nonlinear import Curved, Nonlinear
from shapeprobe.shapes.polytope import Polytope
from shapeprobe.shapes.projected import ProjectedShape
from shapeprobe.shapes.shell import Shell
from shapeprobe.shapes.sign_flip import SignFlip
from shapeprobe.shapes.sphere import Sphere
from shapeprobe.shapes.stripes import Stripes

#: The shapes that ``explain`` fits after the linear and MLP probes.
BUILT_IN: tuple[type[Shape], ...] = (Band, Shell, Gated, SignFlip, Arcs, ClassRing, Circle, Sphere, Polytope, Stripes)
ALL: tuple[type[Shape], ...] = (Linear, Plane, Levels, *BUILT_IN, Curved, Nonlinear)

__all__ = [
    "ALL",
    "BUILT_IN",
    "Arcs",
    "Band",
    "Circle",
    "ClassRing",
    "Curved",
    "FittedShape",
    "Gated",
    "Levels",
    "Linear",
    "Nonlinear",
    "Plane",
    "Polytope",
    "ProjectedShape",
    "Shape",
    "Shell",
    "SignFlip",
    "Sphere",
    "Stripes",
]
