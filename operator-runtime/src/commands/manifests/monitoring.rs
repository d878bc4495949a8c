//! The objects for the Prometheus Operator: a ServiceMonitor that scrapes the operator's metrics,
//! and a PrometheusRule with the alerts of `alerts.yaml`.

use k8s_openapi::{
    api::core::v1::{Service, ServicePort, ServiceSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use operator_core::name::OperatorName;
use serde_json::{Value, json};

use super::{
    deployment::HEALTH_PORT_NAME,
    manifest::{Manifest, labels, metadata_in},
};
use crate::{Error, config::webhooks::service_name};

const API_VERSION: &str = "monitoring.coreos.com/v1";
const METRICS_PORT_NAME: &str = "metrics";
/// The name of each of the SDK's metrics starts with this.
const METRIC_PREFIX: &str = "operator_";

/// The name of the Service for the metrics, which Prometheus also uses as the `job` label. The
/// operator's name is cut to 55 characters, so that the result fits the 63 characters of a
/// Service's name.
fn metrics_service_name(operator: &OperatorName) -> String {
    format!("{:.55}-metrics", service_name(operator.as_str()))
}

/// A headless Service for the pods' health port, which also serves `/metrics`, and a ServiceMonitor
/// that selects this Service.
pub(super) fn service_monitor(operator: &OperatorName, namespace: &str) -> Vec<Manifest> {
    // The extra label keeps the ServiceMonitor from selecting the webhooks' Service as well.
    let mut service_labels = labels(operator);
    service_labels.insert("app.kubernetes.io/component".into(), "metrics".into());
    let monitor_spec = json!({
        "selector": {"matchLabels": service_labels},
        "endpoints": [{"port": METRICS_PORT_NAME}],
    });
    let metadata = ObjectMeta {
        labels: Some(service_labels),
        ..metadata_in(operator, namespace, &metrics_service_name(operator))
    };
    let monitor = Manifest::custom(API_VERSION, "ServiceMonitor", &metadata, &monitor_spec);

    let port = ServicePort {
        name: Some(METRICS_PORT_NAME.into()),
        port: 8080,
        target_port: Some(IntOrString::String(HEALTH_PORT_NAME.into())),
        ..Default::default()
    };
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: Some(labels(operator)),
        ports: Some(vec![port]),
        ..Default::default()
    };
    let service = Service { metadata, spec: Some(spec), ..Default::default() };
    vec![Manifest::built_in(&service), monitor]
}

/// The alerts. Each query selects only this installation's series, so that two operators in one
/// cluster do not raise each other's alerts.
pub(super) fn prometheus_rule(operator: &OperatorName, namespace: &str) -> Result<Manifest, Error> {
    let mut spec: Value =
        serde_saphyr::from_str(include_str!("alerts.yaml")).map_err(Error::setup)?;
    let matchers = format!("job=\"{}\",namespace=\"{namespace}\"", metrics_service_name(operator));
    for group in items_mut(&mut spec, "groups") {
        for rule in items_mut(group, "rules") {
            if let Some(Value::String(query)) = rule.get_mut("expr") {
                *query = narrowed(query, &matchers);
            }
        }
    }
    let metadata = metadata_in(operator, namespace, &operator.dashed());
    Ok(Manifest::custom(API_VERSION, "PrometheusRule", &metadata, &spec))
}

/// The items of the list under `key`.
fn items_mut<'a>(object: &'a mut Value, key: &str) -> &'a mut [Value] {
    match object.get_mut(key) {
        Some(Value::Array(items)) => items,
        _ => &mut [],
    }
}

/// Adds the label `matchers` to each of the SDK's metrics in a PromQL query. With the matchers
/// `job="a"`, `operator_x` becomes `operator_x{job="a"}`, and `operator_x{b="c"}` becomes
/// `operator_x{job="a",b="c"}`.
fn narrowed(query: &str, matchers: &str) -> String {
    let mut result = String::new();
    let mut rest = query;
    while let Some(start) = rest.find(METRIC_PREFIX) {
        let from_name = &rest[start..];
        let name_length = from_name
            .find(|character: char| !character.is_ascii_lowercase() && character != '_')
            .unwrap_or(from_name.len());
        let (through_name, after_name) = rest.split_at(start + name_length);
        result += through_name;
        if let Some(own_matchers) = after_name.strip_prefix('{') {
            result += &format!("{{{matchers},");
            rest = own_matchers;
        } else {
            result += &format!("{{{matchers}}}");
            rest = after_name;
        }
    }
    result + rest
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
