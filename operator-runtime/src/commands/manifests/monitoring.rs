//! The objects for the Prometheus Operator.

use operator_core::name::OperatorName;
use serde_json::{Value, json};

use super::object::{labels, object};
use crate::{Error, config::webhooks::service_name};

const API_VERSION: &str = "monitoring.coreos.com/v1";

/// Prometheus takes it for the `job`.
fn service(operator: &OperatorName) -> String {
    format!("{:.55}-metrics", service_name(operator.as_str()))
}

/// A Service for the health port, and a ServiceMonitor for that.
pub(super) fn service_monitor(operator: &OperatorName, namespace: &str) -> [Value; 2] {
    let mut own = labels(operator);
    own["app.kubernetes.io/component"] = "metrics".into();
    let metadata = json!({"name": service(operator), "namespace": namespace, "labels": own});
    let ports = json!([{"name": "metrics", "port": 8080, "targetPort": "health"}]);
    let service =
        json!({"spec": {"clusterIP": "None", "selector": labels(operator), "ports": ports}});
    let monitor =
        json!({"spec": {"selector": {"matchLabels": own}, "endpoints": [{"port": "metrics"}]}});
    [
        object("v1", "Service", metadata.clone(), operator, service),
        object(API_VERSION, "ServiceMonitor", metadata, operator, monitor),
    ]
}

/// The alerts, for this installation's series alone, so that two operators do not raise each
/// other's.
pub(super) fn prometheus_rule(operator: &OperatorName, namespace: &str) -> Result<Value, Error> {
    let mut spec: Value =
        serde_saphyr::from_str(include_str!("alerts.yaml")).map_err(Error::setup)?;
    let matchers = format!("job=\"{}\",namespace=\"{namespace}\"", service(operator));
    let groups = spec["groups"].as_array_mut().into_iter().flatten();
    for rule in groups.filter_map(|group| group["rules"].as_array_mut()).flatten() {
        rule["expr"] = narrowed(rule["expr"].as_str().unwrap_or_default(), &matchers).into();
    }
    let metadata = json!({"name": operator.dashed(), "namespace": namespace});
    Ok(object(API_VERSION, "PrometheusRule", metadata, operator, json!({"spec": spec})))
}

/// Adds `matchers` to each of the SDK's metrics in a query.
fn narrowed(query: &str, matchers: &str) -> String {
    let mut parts = query.split("operator_");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| {
        let (name, rest) = part.split_at(
            part.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(part.len()),
        );
        match rest.strip_prefix('{') {
            Some(rest) => format!("{done}operator_{name}{{{matchers},{rest}"),
            None => format!("{done}operator_{name}{{{matchers}}}{rest}"),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_metric_of_a_query_is_narrowed() {
        assert_eq!(
            narrowed(r#"rate(operator_a_total{b="c"}[5m]) > operator_d"#, r#"job="j""#),
            r#"rate(operator_a_total{job="j",b="c"}[5m]) > operator_d{job="j"}"#
        );
    }
}
