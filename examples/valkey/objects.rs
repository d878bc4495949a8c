// The children of a Valkey.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, PodTemplateSpec, Secret, Service},
    policy::v1::PodDisruptionBudget,
};
use operator_runtime::{
    prelude::*,
    workloads::{child_name, restart_on},
};
use serde_json::{Value, from_value};

use super::{
    Valkey,
    server::{NOBODY, PORT},
};

pub const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
/// A server is ready if it is the primary, or has caught up with it.
const READINESS: &str = "valkey-cli info replication | grep -E 'role:master|master_link_status:up'";

pub fn new_password() -> Result<Secret> {
    let password = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    Ok(Secret { string_data: Some([("password".into(), password)].into()), ..Default::default() })
}

pub fn config_map(db: &Valkey) -> Result<ConfigMap> {
    let mut file =
        "repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\nrepl-timeout 10\n".to_owned();
    for (name, value) in &db.spec.config {
        let is_one_line = name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
            && !value.contains(char::is_control);
        ensure!(
            is_one_line,
            Permanent::new(format!(
                "spec.config has {name:?}, which must be one word, with a value of one line"
            ))
        );
        file += &format!("{name} {value}\n");
    }
    let name = child_name::<ConfigMap>(db, "config");
    Ok(from_value(json!({"metadata": {"name": name}, "data": {"valkey.conf": file}}))?)
}

pub fn headless_service(db: &Valkey) -> Result<Service> {
    let spec = json!({"clusterIP": "None", "selector": labels(db), "ports": [{"port": PORT}]});
    Ok(from_value(
        json!({"metadata": {"name": child_name::<Service>(db, "members")}, "spec": spec}),
    )?)
}

pub fn primary_service(db: &Valkey, primary: &str) -> Result<Service> {
    let mut selector = labels(db);
    selector[POD_NAME_LABEL] = primary.into();
    let spec = json!({"selector": selector, "ports": [{"port": PORT}]});
    Ok(from_value(json!({"metadata": {"name": child_name::<Service>(db, "")}, "spec": spec}))?)
}

/// A node's drain takes one member at a time too.
pub fn disruption_budget(db: &Valkey) -> Result<PodDisruptionBudget> {
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": labels(db)}});
    Ok(from_value(json!({"metadata": {"name": db.name_any()}, "spec": spec}))?)
}

pub fn stateful_set(db: &Valkey, config: &ConfigMap) -> Result<StatefulSet> {
    let resources = json!({"requests": {"storage": format!("{}Gi", db.spec.size)}});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
    let spec = json!({
        "replicas": db.spec.replicas,
        "serviceName": child_name::<Service>(db, "members"),
        "selector": {"matchLabels": labels(db)},
        "template": pod_template(db, config)?,
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    });
    Ok(from_value(json!({"metadata": {"name": child_name::<StatefulSet>(db, "")}, "spec": spec}))?)
}

fn pod_template(db: &Valkey, config: &ConfigMap) -> Result<PodTemplateSpec> {
    let password = json!({"secretKeyRef": {"name": db.name_any(), "key": "password"}});
    // The arguments come after the file, so no setting from the spec overrides them.
    let arguments = format!(
        "/config/valkey.conf --dir /data --port {PORT} --replicaof {NOBODY} {PORT} \
         --appendonly yes --replica-read-only yes \
         --requirepass $(REDISCLI_AUTH) --primaryauth $(REDISCLI_AUTH)"
    );
    let valkey = json!({
        "name": "valkey",
        "image": db.spec.image,
        "args": arguments.split(' ').collect::<Vec<_>>(),
        // valkey-cli reads this variable too.
        "env": [{"name": "REDISCLI_AUTH", "valueFrom": password}],
        "readinessProbe": {"exec": {"command": ["sh", "-c", READINESS]}, "periodSeconds": 2, "timeoutSeconds": 5},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "config", "mountPath": "/config"}],
    });
    let spread = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels(db)},
    });
    let spec = json!({
        "containers": [valkey],
        "volumes": [{"name": "config", "configMap": {"name": config.name_any()}}],
        "topologySpreadConstraints": [spread],
        "automountServiceAccountToken": false,
        "securityContext": {"runAsUser": 999, "fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch"},
    });
    let mut template = from_value(json!({"metadata": {"labels": labels(db)}, "spec": spec}))?;
    restart_on(&mut template, config);
    if let Some(pod_override) = &db.spec.pod_override {
        pod_override.apply_to(&mut template)?;
    }
    Ok(template)
}

fn labels(db: &Valkey) -> Value {
    json!({"valkey.example.com/name": child_name::<StatefulSet>(db, "")})
}
