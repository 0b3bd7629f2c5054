"""The doctor's report, for people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from accelerators.cli._layout import hanging, table
from accelerators.host import Host


def render(report: Mapping[str, Any], host: Host | None) -> str:
    sections = [list(_devices(report)), [hanging(f"{label:<11}", text) for label, text in _findings(report, host)]]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _devices(report: Mapping[str, Any]) -> Iterator[str]:
    devices = report["devices"]
    if not devices:
        return
    rows = [("  DEVICE", "STATUS", "DETAILS")]
    rows += [
        (f"{'*' if each['name'] == report['selected'] else ' '} {each['name']}", each["status"], "") for each in devices
    ]
    header, *labels = table(rows)
    indent = header.index("DETAILS")
    yield header
    for label, device in zip(labels, devices, strict=True):
        yield hanging(label.ljust(indent), _details(device))
        if device["remedy"]:
            yield hanging(" " * indent + "Remedy: ", str(device["remedy"]))


def _details(device: Mapping[str, Any]) -> str:
    mark = "SIMULATED " if device["simulated"] else ""
    if device["status"] != "available":
        return f"{mark}{device['reason'] or ''}"
    hardware = " x ".join(str(part) for part in (device["count"], device["model"]) if part)
    parts = [hardware, device["stack"] and f"{device['stack']} stack", f"backend {device['backend']}"]
    parts += [f"{wide} as {narrow}" for wide, narrow in (device["narrowed"] | device["replaced"]).items()]
    able = f"; can {', '.join(device['capabilities'])}" if device["capabilities"] else ""
    return mark + ", ".join(filter(None, parts)) + able


def _findings(report: Mapping[str, Any], host: Host | None) -> Iterator[tuple[str, str]]:
    if host:
        yield "Host", f"{host.platform} {host.machine}, torch {host.package_version('torch') or 'is not installed'}"
        yield "Selected", report["selected"] or "nothing"
    if ranks := report["ranks"]:
        known = {name: "?" if value is None else value for name, value in ranks.items()}
        place = ", local rank {local_rank} of {local_world_size}, node {node_rank}, master {master_addr}:{master_port}"
        line = "rank {rank} of {world_size}" + (place if ranks["world_size"] > 1 else "") + ", launcher {launcher}"
        yield "Ranks", line.format(**known)
    if placement := report["placement"]:
        physical = placement["physical"]
        yield "Placement", placement["device"] + ("" if physical is None else f", physical device {physical}")
        if placement["env"]:
            yield "Sets", " ".join(f"{name}={value}" for name, value in placement["env"].items())
    for warning in report["warnings"]:
        yield "Warning", warning
    for error in report["errors"]:
        yield "Error", f"{error['type']}: {error['message']}"
