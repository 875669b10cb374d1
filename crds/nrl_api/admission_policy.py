"""The ValidatingAdmissionPolicy that has the rules about an RLRun's spec as a whole.

In the CRD, the API server would evaluate these hundreds of rules at every write of a status too, and would copy the
spec's schema for each field that one of them reads. A policy runs only when the spec changes, and on plain maps.
"""

import json
import re
from collections.abc import Sequence

from nrl_api import names
from nrl_api.schema.base import CelRule, Json

_RULES_PER_VARIABLE = 20  # CEL limits an expression's length, and the rules keep growing in number.
_MAX_MESSAGE_CHARACTERS = 5000  # The API server discards a message of more than 5 KiB.


def must_be_in_crd(rule: CelRule) -> bool:
    """Whether `kubectl scale` could break the rule. For that request, a policy is shown a Scale and not the run."""
    return "cluster.rollout" in rule.cel.replace("?", "")


def policy(spec_rules: Sequence[CelRule], transition_rules: Sequence[CelRule]) -> Json:
    """Returns the policy, for rules whose `self` is the spec and for rules that compare `self` with `oldSelf`.

    The API server reports only the first validation that fails. So there is just one, which lists all broken rules.
    """
    faults = [_fault(re.sub(r"\bself\b", "object.spec", rule.cel), f"spec.{rule.field}", rule) for rule in spec_rules]
    for rule in transition_rules:
        cel = re.sub(r"\bself\b", "object", rule.cel).replace("oldSelf", "oldObject")
        faults.append(_fault(f"oldObject == null || {cel}", rule.field, rule))
    parts = {
        f"faultsFrom{start}": "[\n" + ",\n".join(faults[start : start + _RULES_PER_VARIABLE]) + "\n]"
        for start in range(0, len(faults), _RULES_PER_VARIABLE)
    }
    all_faults = " + ".join(f"variables.{name}" for name in parts)
    variables = parts | {"faults": f"({all_faults}).filter(fault, fault != '').join(' | ')"}
    is_short = f"size(variables.faults) <= {_MAX_MESSAGE_CHARACTERS}"
    message = f"{is_short} ? variables.faults : variables.faults.substring(0, {_MAX_MESSAGE_CHARACTERS})"
    resource_rule = {
        "apiGroups": [names.GROUP],
        "apiVersions": [names.VERSION],
        "resources": [names.PLURAL],
        "operations": ["CREATE", "UPDATE"],
    }
    # A stored run that breaks a newer rule can still be annotated, and so be saved or handed over.
    spec_is_new = {"name": "spec-is-new", "expression": "oldObject == null || object.spec != oldObject.spec"}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [resource_rule]},
        "matchConditions": [spec_is_new],
        "variables": [{"name": name, "expression": expression} for name, expression in variables.items()],
        "validations": [{"expression": "variables.faults == ''", "messageExpression": message}],
    }
    return _manifest("ValidatingAdmissionPolicy", spec)


def binding() -> Json:
    """Returns the object that enforces the policy in all namespaces."""
    return _manifest("ValidatingAdmissionPolicyBinding", {"policyName": names.RESOURCE, "validationActions": ["Deny"]})


def _fault(cel: str, path: str, rule: CelRule) -> str:
    """Returns the expression that gives the rule's message if `cel` is false, and otherwise an empty string."""
    message = json.dumps(f"{path}: {rule.message}")
    return f"({cel}) ? '' : {message}"


def _manifest(kind: str, spec: Json) -> Json:
    # `helm uninstall` leaves the runs, so it must leave their rules too.
    metadata = {"name": names.RESOURCE, "annotations": {"helm.sh/resource-policy": "keep"}}
    return {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}
