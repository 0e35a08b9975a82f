"""Headers of earlier format versions, rewritten as the present one has them."""

import collections
from typing import Any

# Settings that version 1 wrote as arrays if they were NumPy's numbers.
_SETTINGS = ("degree", "outputs", "max_points", "neighbors", "likelihood_terms")
# Arguments of `load` that may be lists themselves, so that a list cannot mean one for each place.
_SHARED = ("params", "args", "solver", "gp_kernel_functions", "gp_mean_functions", "gp_init_kwargs")


def from_version_1(header: Any) -> Any:
    """Version 1 has names for a schema, likelihoods for readings, and no checksums or numbers."""
    seen = collections.Counter[str]()

    def migrated(node: Any) -> Any:
        if isinstance(node, list):
            return [migrated(part) for part in node]
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return node | {"checksum": None}
        if "dict" in node:
            return {"dict": [[_scalar(migrated(k)), migrated(item)] for k, item in node["dict"]]}
        if "own" in node:
            # Version 1 did not record which places held the same function, so number them all.
            name = node["own"]
            single = name in _SHARED
            seen[name] += 1
            return node | {
                "number": 0 if single else seen[name] - 1,
                "leaves": migrated(node["leaves"]),
            }
        if "record" in node:
            return _record(node["record"], {k: migrated(v) for k, v in node["fields"].items()})
        return {kind: migrated(parts) for kind, parts in node.items()}

    return migrated(header)


def _scalar(node: Any) -> Any:
    return {"scalar": node} if isinstance(node, dict) and "array" in node else node


def _record(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    if name in ("Data", "MixtureFit", "GGMP"):
        names = (fields.pop("columns") or {"tuple": []})["tuple"]
        columns = [{"tuple": [label, "number", None]} for label in names]
        schema = {"columns": {"list": columns}, "outputs": {"tuple": []}}
        fields["schema"] = {"record": "Schema", "fields": schema}
    if name != "Data":
        fields |= {key: _scalar(fields[key]) for key in _SETTINGS if key in fields}
    likelihood = fields["gps"]["likelihood"] if name == "MixtureFit" else fields.pop("check", None)
    return {"record": name, "fields": fields, "likelihood": likelihood}
