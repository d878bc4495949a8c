//! What all generated objects have in common.

use operator_core::{json::patch, name::OperatorName};
use serde_json::{Value, json};

pub(super) fn labels(operator: &OperatorName) -> Value {
    json!({"app.kubernetes.io/name": operator.as_str()})
}

/// An object with the operator's label, and without the nulls in `metadata` and `rest`.
pub(super) fn object(
    api_version: &str,
    kind: &str,
    metadata: Value,
    operator: &OperatorName,
    mut rest: Value,
) -> Value {
    patch::merge(
        &mut rest,
        &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}),
    );
    patch::merge(&mut rest["metadata"]["labels"], &labels(operator));
    patch::drop_nulls(&mut rest);
    rest
}
