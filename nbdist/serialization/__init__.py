"""Serializes objects, and transfers them between the kernel and the ranks."""

lazy from .payload import SerializedPayload, serialize_objects
lazy from .streams import Endpoint

__all__ = ["Endpoint", "SerializedPayload", "serialize_objects"]
