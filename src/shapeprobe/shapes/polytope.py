"""The interior of a convex polytope: the soft minimum of ``offsetᵢ − normalᵢ · u`` over its faces."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import equalise_directions, require_binary
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape, compute_min_fraction
from shapeprobe.solvers.target import Target

MAX_FACES = 10


@dataclass(frozen=True)
class Polytope(ProjectedShape):
    faces: int = 3

    name = "polytope"
    is_flexible = True
    edit = "cross a face"

    @classmethod
    def variants(cls, problem: Problem) -> list["Polytope"]:
        return [cls(2, 2), cls(2, 3), cls(2, 4), cls(3, 4)] if problem.target.binary else []

    def larger(self) -> list["Polytope"]:
        sizes = [(self.dims, self.faces + 1), (self.dims, self.faces - 1), (self.dims + 1, self.dims + 2)]
        sizes += [(self.dims, 2 * self.dims), (self.dims + 1, min(self.faces + 1, 2 * self.dims + 2))]
        return [Polytope(dims, faces) for dims, faces in sizes if dims <= faces <= MAX_FACES]

    @property
    def parts(self) -> int:
        return self.faces

    def generate_normals(self, random: Random) -> Tensor:
        """Return ``[faces, dims]`` evenly spaced unit normals; orthogonal ones if ``faces <= dims``."""
        normals = normalize(random.normal(self.faces, self.dims))
        if self.faces <= self.dims:
            return torch.linalg.qr(normals.T).Q.T
        if self.dims == 2:
            angles = torch.arange(self.faces, device=normals.device) * 2 * math.pi / self.faces
            return torch.stack([angles.cos(), angles.sin()], 1)
        for _ in range(60):
            normals = normalize(normals - 0.1 * (2 * normals @ normals.T).exp().fill_diagonal_(0) @ normals)
        return normals

    def start(self, count: int, random: Random) -> Params:
        normals = self.generate_normals(random).expand(count, 1, -1, -1)
        return {"normals": 3 * normals, "offsets": 2 + random.uniform(count, 1, self.faces)}

    def compute_face_distances(self, coordinates: Tensor, params: Params) -> Tensor:
        """Return the ``[..., faces, rows]`` signed distances from the faces, positive outside."""
        return normalize(params["normals"].squeeze(-3), dim=-1) @ coordinates.mT - params["offsets"].mT

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return -self.compute_face_distances(coordinates, params).logsumexp(-2)

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        """Whether every face is necessary: for each, some rows are outside that face only."""
        is_outside = self.compute_face_distances(coordinates, params) > 0
        outside_one_face = is_outside[:, is_outside.sum(0) == 1]
        return (
            compute_min_fraction(outside_one_face.float().argmax(0), self.faces) > 0.02
            if outside_one_face.numel()
            else False
        )

    def faces_of(self, fitted: FittedShape) -> Tensor:
        return torch.cat([normalize(fitted.params["normals"][0]), fitted.params["offsets"].T], 1)

    def details(self, fitted: FittedShape) -> Details:
        return replace(super().details(fitted), faces=self.faces)

    def is_found_as(self, name: str, dims: int, details: Details) -> bool:
        return super().is_found_as(name, dims, details) and details.faces == self.faces

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Place class 1 just inside the faces and class 0 just outside, so that no ellipse separates them."""
        require_binary(self, target)
        if self.faces <= self.dims:
            raise InputError(f"a closed polytope in {self.dims} dimensions needs at least {self.dims + 1} faces")
        directions = equalise_directions(coordinates, target)
        boundary_radius = 1 / (directions @ self.generate_normals(Random(0, coordinates.device)).T).amax(1)
        gap = min(0.25, float(boundary_radius.max() / boundary_radius.min() - 1) / 4)
        return directions * (1.5 * boundary_radius * (1 + gap - 2 * gap * target.values))[:, None]

    def phrase(self, fitted: FittedShape) -> str:
        return f"a polytope: {self.inside(fitted)} inside {self.faces} flat faces in {self.dims} dimensions"
