"""Three parametric airframes. Their fields are the keys of types.toml. Lengths are in meters."""

from __future__ import annotations

from typing import Literal

import msgspec
import numpy as np

from laa3d_devkit.geometry.vectors import stack_components
from laa3d_devkit.sim.aircraft.model import AircraftParts, Rotor
from laa3d_devkit.sim.aircraft.shapes import (
    PaintRegion,
    build_duct,
    build_fuselage,
    build_superellipsoid,
    build_tube,
    build_wing,
)
from laa3d_devkit.sim.math_utils import UP
from laa3d_devkit.utils.typing import FloatArray

Vector3 = tuple[float, float, float]
LandingGear = Literal["none", "feet", "legs", "skids", "wheels"]


class Airframe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="airframe"):
    """The fields common to all airframes. Positions are relative to the center of the body."""

    category: str
    prevalence: int = 1
    """The sampling weight relative to the other types of its class."""
    speed_mps: float
    body: Vector3
    """Length, width and height of the cabin, or of a drone's shell."""
    squareness: float = 2.4
    windows: int = 0
    rotor_radius: float
    blades: int = 2
    chord: float = 0.16
    coaxial: bool = False
    gear: LandingGear = "none"
    clearance: float = 0.0
    """The distance from the belly to the ground."""
    payload: Literal["none", "gimbal", "parcel", "tank"] = "none"

    def build_parts(self) -> AircraftParts:
        parts = AircraftParts()
        self._add_structure(parts)
        self._add_gear(parts)
        self._add_payload(parts)
        return parts

    def _add_structure(self, parts: AircraftParts) -> None:
        raise NotImplementedError

    def _add_lift_rotor(self, parts: AircraftParts, mount: FloatArray) -> None:
        """Add a motor at `mount`, with one rotor above it or a coaxial pair."""
        height = 0.2 * self.rotor_radius * UP
        parts.add_meshes(
            build_tube(mount - height * (1 if self.coaxial else 0.3), mount + height, height[2] * 0.6, PaintRegion.DARK)
        )
        for side in (1, -1) if self.coaxial else (1,):
            parts.rotors.append(Rotor(mount + side * height * 1.1, self.rotor_radius, self.blades, self.chord))

    def _add_gear(self, parts: AircraftParts) -> None:
        length, width, height = self.body
        ground_z = -height / 2 - self.clearance
        half_track, strut_radius = 0.5 * width + 0.3 * self.clearance, 0.02 * width + 0.02 * self.clearance
        paint = PaintRegion.DARK if self.windows else PaintRegion.ARM
        if self.gear in ("skids", "legs"):
            splay = 1.0 if self.gear == "skids" else 2.2
            for x in (-0.22 * length, 0.2 * length):
                strut_bend = [x, 0.85 * half_track, -height / 2 - 0.15 * self.clearance]
                parts.add_meshes(
                    build_tube([x, 0.2 * width, -0.4 * height], strut_bend, strut_radius, paint).with_mirror()
                )
                parts.add_meshes(
                    build_tube(
                        strut_bend, [x * splay, half_track * splay**0.4, ground_z], strut_radius, paint
                    ).with_mirror()
                )
        if self.gear == "skids":
            skid_front = np.array([0.36 * length, half_track, ground_z])
            parts.add_meshes(
                build_tube([-0.36 * length, half_track, ground_z], skid_front, strut_radius, paint).with_mirror()
            )
            parts.add_meshes(
                build_tube(
                    skid_front, skid_front + stack_components(0.08 * length, 0, 0.035 * length), strut_radius, paint
                ).with_mirror()
            )
        if self.gear == "wheels":
            tire_diameter = 0.85 * self.clearance
            for x, y in ((0.33 * length, 0.05 * width), (-0.2 * length, half_track)):
                axle = [x, y, ground_z + tire_diameter / 2]
                parts.add_meshes(
                    build_tube([x, 0.6 * y, -0.3 * height], axle, 1.3 * strut_radius, PaintRegion.METAL).with_mirror()
                )
                parts.add_meshes(
                    build_superellipsoid(
                        axle, [tire_diameter, 0.4 * tire_diameter, tire_diameter], PaintRegion.DARK
                    ).with_mirror()
                )

    def _add_payload(self, parts: AircraftParts) -> None:
        length, width, height = self.body
        available_height = max(self.clearance, 0.5 * height)
        if self.payload == "gimbal":
            gimbal_size = min(0.62 * available_height, 0.55 * width)
            lens = np.array([0.32 * length, 0, -0.42 * height - 0.6 * gimbal_size])
            parts.add_meshes(build_tube(lens, lens + gimbal_size * UP, 0.18 * gimbal_size, PaintRegion.METAL))
            parts.add_meshes(build_superellipsoid(lens, [gimbal_size] * 3, PaintRegion.DARK, 3.5))
            parts.add_meshes(
                build_tube(
                    lens, lens + stack_components(0.65 * gimbal_size, 0, 0), 0.3 * gimbal_size, PaintRegion.GLASS
                )
            )
        elif self.payload != "none":
            size = [0.72 * length, 0.92 * width, 0.85 * available_height]
            paint, squareness = (PaintRegion.CARGO, 12) if self.payload == "parcel" else (PaintRegion.WING, 3.5)
            parts.add_meshes(build_superellipsoid([0, 0, -0.45 * height - size[2] / 2], size, paint, squareness))


class Multirotor(Airframe, frozen=True, kw_only=True, tag="multirotor"):
    """A body with rotor arms, from a small ducted drone to an air taxi."""

    motors: tuple[Vector3, ...]
    """The motor positions on the left side. They are mirrored to the right."""
    arm_radius: float
    arm_root: float = 0.0
    """The height at which the arms join the body. Above the roof, they join on a mast."""
    ducts: bool = False
    crown_radius: float = 0.0
    """The radius of a ring that connects the arms; 0 for none."""
    battery: bool = False
    antennas: float = 0.0

    def _add_structure(self, parts: AircraftParts) -> None:
        length, width, height = self.body
        if self.windows:
            parts.add_meshes(build_fuselage(self.body, 1.15 * length, 0.3, self.squareness, self.windows)[0])
        else:
            parts.add_meshes(build_superellipsoid([0, 0, 0], self.body, PaintRegion.TOP, self.squareness))
            parts.add_meshes(
                build_superellipsoid(
                    [0, 0, -0.2 * height], np.multiply(self.body, [0.9, 0.92, 0.7]), PaintRegion.BELLY, 3
                )
            )
        on_mast = self.arm_root > height / 2
        if on_mast:
            parts.add_meshes(build_tube([0, 0, 0], self.arm_root * UP, 0.3 * width, PaintRegion.TOP, 0.7))
        for x, y, z in self.motors:
            root = [0, 0] if on_mast else [np.clip(x, -0.3 * length, 0.3 * length), 0.25 * width]
            parts.add_meshes(
                build_tube([*root, self.arm_root], [x, y, z], self.arm_radius, PaintRegion.ARM, 0.75).with_mirror()
            )
            if self.gear == "feet":
                foot = [x, y, -height / 2 - self.clearance]
                parts.add_meshes(build_tube([x, y, z], foot, 0.8 * self.arm_radius, PaintRegion.TIP, 0.5).with_mirror())
            if self.ducts:
                radius = self.rotor_radius
                parts.add_meshes(
                    build_duct(
                        [x, y, z + 0.15 * radius], UP, 1.05 * radius, 0.7 * radius, 0.14 * radius, PaintRegion.TIP
                    ).with_mirror()
                )
            for side in (1, -1):
                self._add_lift_rotor(parts, np.array([x, side * y, z]))
        if self.crown_radius:
            thickness = 2.6 * self.arm_radius
            parts.add_meshes(
                build_duct(self.motors[0][2] * UP, UP, self.crown_radius, thickness, thickness, PaintRegion.WING)
            )
        if self.battery:
            size = [0.6 * length, 0.75 * width, 0.7 * min(height, width)]
            parts.add_meshes(
                build_superellipsoid([-0.1 * length, 0, 0.45 * height + 0.3 * size[2]], size, PaintRegion.BAND, 6)
            )
        if self.antennas:
            top = np.array([-0.35 * length, 0.3 * width, height / 2 + self.antennas])
            parts.add_meshes(build_tube(top * [0.8, 1, 0], top, 0.04 * self.antennas, PaintRegion.DARK).with_mirror())
            parts.add_meshes(
                build_superellipsoid(top, np.array([0.35, 0.35, 0.15]) * self.antennas, PaintRegion.WING).with_mirror()
            )


class Wing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The left half of a wing or a tail, between two points at half chord."""

    root: Vector3
    tip: Vector3
    chord: float
    taper: float = 0.6


class Winged(Airframe, frozen=True, kw_only=True, tag="winged"):
    """Wings with rotors on booms: hybrid drones, and lift-and-cruise and tilt-rotor eVTOLs."""

    length: float
    wings: tuple[Wing, ...]
    booms: tuple[tuple[float, float, float, float], ...] = ()
    """Front x, rear x, y and z of each boom on the left side."""
    motors: tuple[Vector3, ...] = ()
    tilting_motors: tuple[Vector3, ...] = ()
    propeller: tuple[float, float] | None = None
    """The x and the radius of a propeller for cruising."""

    def _add_structure(self, parts: AircraftParts) -> None:
        shell, tail = build_fuselage(self.body, self.length, 0.3, self.squareness, self.windows)
        parts.add_meshes(
            shell,
            *(
                build_wing(wing_spec.root, wing_spec.tip, wing_spec.chord, wing_spec.taper).with_mirror()
                for wing_spec in self.wings
            ),
        )
        boom_diameter = 0.26 * self.rotor_radius
        for front, rear, y, z in self.booms:
            size = [front - rear + 2 * boom_diameter, boom_diameter, 1.15 * boom_diameter]
            parts.add_meshes(build_superellipsoid([(front + rear) / 2, y, z], size, PaintRegion.ARM, 3).with_mirror())
        for side in ([1, 1, 1], [1, -1, 1]):
            for motor in self.motors:
                self._add_lift_rotor(parts, np.multiply(motor, side))
            for motor in self.tilting_motors:
                pivot = np.multiply(motor, side)
                hub = pivot + 2 * boom_diameter * UP
                for end, taper in ((pivot - 0.8 * boom_diameter * UP, 0.6), (hub + 0.6 * boom_diameter * UP, 0.15)):
                    parts.nacelles.append(
                        (
                            build_tube(pivot + boom_diameter * UP, end, 0.7 * boom_diameter, PaintRegion.TOP, taper),
                            pivot,
                        )
                    )
                parts.rotors.append(Rotor(hub, self.rotor_radius, self.blades, self.chord, pivot=pivot))
        if self.propeller:
            x, radius = self.propeller
            hub = np.array([x, 0, tail[2] if x < 0 else -0.2 * self.body[2]])
            parts.add_meshes(build_superellipsoid(hub, [0.6 * radius, 0.25 * radius, 0.25 * radius], PaintRegion.DARK))
            parts.rotors.append(Rotor(hub, radius, 3, axis=(1, 0, 0)))


class Helicopter(Airframe, frozen=True, kw_only=True, tag="helicopter"):
    """A cabin, a tail boom and a main rotor."""

    length: float
    """From the nose to the end of the boom."""
    mast: float
    """From the roof to the hub."""
    boom: float = 0.36
    engines: int = 1
    tail: Literal["rotor", "high-rotor", "fenestron", "twin-fins"] = "rotor"
    sponsons: bool = False

    def _add_structure(self, parts: AircraftParts) -> None:
        length, width, height = self.body
        shell, tail = build_fuselage(self.body, self.length, self.boom, self.squareness, self.windows)
        hub = np.array([-0.04 * length, 0, height / 2 + self.mast])
        parts.add_meshes(shell, build_tube(hub * [1, 0, 0], hub, 0.055 * width, PaintRegion.DARK))
        for level in (hub, hub - 0.5 * self.mast * UP)[: 1 + self.coaxial]:
            parts.add_meshes(build_superellipsoid(level, [0.5 * width, 0.5 * width, 0.14 * width], PaintRegion.DARK))
            parts.rotors.append(Rotor(level, self.rotor_radius, self.blades, self.chord))
        if self.engines:
            cowl = np.array([-0.15 * length, 0.15 * width * (self.engines - 1), 0.48 * height])
            parts.add_meshes(
                build_superellipsoid(
                    cowl, [0.66 * length, 0.5 * width, 0.55 * height], PaintRegion.BAND, 2.6
                ).with_mirror()
            )
            exhaust = cowl + stack_components(-0.39 * length, 0.12 * width, 0.1 * height)
            parts.add_meshes(build_tube(cowl, exhaust, 0.085 * width, PaintRegion.DARK).with_mirror())
        else:
            parts.add_meshes(build_wing(hub * [1, 0, 0], hub * [1, 0, 0.88], 0.3 * length, 0.55, PaintRegion.TOP))
        if self.sponsons:
            size = [0.34 * length, 0.4 * width, 0.36 * height]
            parts.add_meshes(
                build_superellipsoid(
                    [-0.2 * length, 0.52 * width, -0.3 * height], size, PaintRegion.STRIPE, 2.6
                ).with_mirror()
            )
        self._add_tail(parts, tail)

    def _add_tail(self, parts: AircraftParts, end: FloatArray) -> None:
        unit = 0.1 * self.rotor_radius
        has_dual_fins = self.tail == "twin-fins"
        root = end + stack_components((0.5 if has_dual_fins else 3) * unit, 0, 0)
        tip = root + stack_components(0, 2.3 * unit, 0)
        parts.add_meshes(build_wing(root, tip, unit, 0.8, PaintRegion.TAIL).with_mirror())
        if self.tail in ("twin-fins", "fenestron"):
            scale = unit * (1.8 if has_dual_fins else 0.8)
            for fin_height in (0.9, -0.6):
                parts.add_meshes(
                    build_wing(
                        tip, tip + stack_components(-0.2 * scale, 0, fin_height * scale), scale, 0.7, PaintRegion.TAIL
                    ).with_mirror()
                )
        if has_dual_fins:
            return
        top = end + stack_components(-1.4 * unit, 0, 3 * unit)
        if self.tail == "fenestron":
            hub = end - [0.9 * unit, 0, 0]
            parts.add_meshes(build_duct(hub, [0, 1, 0], 0.85 * unit, 0.7 * unit, 0.6 * unit, PaintRegion.TAIL))
            parts.add_meshes(
                build_wing(
                    hub + 1.1 * unit * UP,
                    top + stack_components(-0.6 * unit, 0, 0.6 * unit),
                    1.9 * unit,
                    0.55,
                    PaintRegion.TAIL,
                )
            )
            parts.add_meshes(build_superellipsoid(hub, [0.6 * unit] * 3, PaintRegion.DARK))
            parts.rotors.append(Rotor(hub, 0.82 * unit, 8, 0.25, (0, 1, 0)))
            return
        parts.add_meshes(build_wing(end, top, 1.6 * unit, 0.55, PaintRegion.TAIL))
        if self.tail == "rotor":
            parts.add_meshes(
                build_wing(end, end + stack_components(-0.6 * unit, 0, -1.6 * unit), 1.2 * unit, 0.55, PaintRegion.TAIL)
            )
        gearbox = end if self.tail == "rotor" else top - 0.3 * unit * UP
        hub = gearbox - [0, 0.6 * unit, 0]
        parts.add_meshes(build_tube(gearbox, hub, 0.18 * unit, PaintRegion.DARK))
        parts.rotors.append(Rotor(hub, 1.8 * unit, 2 if self.tail == "rotor" else 4, 0.17, (0, 1, 0)))
