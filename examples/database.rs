// Runs a PostgreSQL for each `Database`: a StatefulSet whose volume can grow, a password made once,
// TLS from a Secret, a migration Job, scheduled backups, and a ServiceMonitor if the cluster has that
// kind.

use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        batch::v1::Job,
        core::v1::{PersistentVolumeClaim, PodTemplateSpec, Secret, Service},
    },
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use operator_runtime::{
    prelude::*,
    workloads::{PodOverride, Window, child_name, restart_on},
};
use serde_json::{Value, from_value};

const QUOTA_GIB: u32 = 1000;
/// The sidecar that this release ships with. The variable of the same name overrides it. Nobody's
/// spec asks for a new one, so the databases then restart a few at a time, each in its window.
const EXPORTER_IMAGE: &str = "prometheuscommunity/postgres-exporter:v0.17.1";
resource!(ServiceMonitor, "monitoring.coreos.com/v1", "servicemonitors", namespaced);

/// A PostgreSQL server. Its password is the key `password` of the Secret with the same name.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "Database",
    namespaced,
    status = "DatabaseStatus"
)]
#[kube(printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".status.version"}"#)]
#[kube(printcolumn = r#"{"name": "Endpoint", "type": "string", "jsonPath": ".status.endpoint"}"#)]
#[serde(rename_all = "camelCase")]
struct DatabaseSpec {
    /// The size of its volume, in GiB. It can only grow.
    size: u32,
    /// The tag of the `postgres` image.
    #[serde(default = "default_version")]
    version: String,
    /// The name of a Secret with `tls.crt` and `tls.key`. A new certificate restarts the server.
    tls_secret: Option<String>,
    /// A strategic merge patch for the server's pod, such as for its resources or its node.
    pod_override: Option<PodOverride>,
    /// When a new release of the operator may restart the server. The default is at any time.
    window: Option<Window>,
    backup: Option<Backup>,
}

/// Dumps on a schedule, to a volume claim whose name ends in `-backups`. It outlives the Database.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Backup {
    /// A cron expression, such as `0 3 * * *`.
    schedule: String,
    /// The time zone of the schedule, such as `Europe/Berlin`. The default is UTC.
    time_zone: Option<String>,
    /// How many dumps are kept, and how many of their Jobs.
    #[serde(default = "default_keep")]
    #[schemars(range(min = 1, max = 100))]
    keep: u8,
}

fn default_keep() -> u8 {
    3
}

fn default_version() -> String {
    "17.5".into()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct DatabaseStatus {
    endpoint: Option<String>,
    /// The size with which it was last ready.
    size: Option<u32>,
    /// The version with which it was last ready.
    version: Option<String>,
    /// The time for which the last successful backup was scheduled. It is in the dump's name.
    last_backup: Option<Time>,
    conditions: Option<Vec<Condition>>,
}

#[on::reconcile(condition = "Ready", plannable)]
async fn serve(
    db: &Database,
    referenced: Refs<Secret>,
    secrets: Children<Secret>,
    services: Children<Service>,
    members: Members,
    jobs: Children<Job>,
    monitors: Children<ServiceMonitor>,
) -> Result<DatabaseStatus> {
    let name = db.name_any();
    let DatabaseSpec { size, version, tls_secret, .. } = db.spec.clone();
    ensure!(
        (1..=QUOTA_GIB).contains(&size),
        Permanent::new(format!("size must be 1 to {QUOTA_GIB} GiB"))
    );
    let tls = match tls_secret {
        Some(name) => Some(referenced.require(name).await?),
        None => None,
    };
    // The volume outlives the Database, so its password must too.
    secrets.keeping().ensure(&name, new_password).await?;
    services.apply(service(db)?).await?;
    members.within(db.spec.window.as_ref()).apply(stateful_set(db, tls)?).await?.roll().await?;
    jobs.once(&version, migration(db)?).await?;
    if monitors.is_served() {
        let spec =
            json!({"selector": {"matchLabels": labels(db)}, "endpoints": [{"port": "metrics"}]});
        monitors.apply(ServiceMonitor::new(&name, json!({"spec": spec}))).await?;
    }
    let endpoint = Some(format!("{}.{}.svc:5432", host(db), db.namespace().unwrap_or_default()));
    Ok(DatabaseStatus { endpoint, size: Some(size), version: Some(version), ..Default::default() })
}

#[on::timer(
    cron_field = "spec.backup.schedule",
    zone_field = "spec.backup.timeZone",
    condition = "BackedUp"
)]
async fn back_up(
    db: &Database,
    attempt: Attempt,
    claims: Children<PersistentVolumeClaim>,
    jobs: Children<Job>,
) -> Result<DatabaseStatus> {
    let keep = db.spec.backup.as_ref().map_or(default_keep(), |backup| backup.keep);
    let scheduled = Timestamp::try_from(attempt.scheduled())?;
    claims.keeping().ensure(backup_claim(db), || new_backup_claim(db)).await?;
    jobs.history(keep.into()).once(attempt.idempotency_key(), dump(db, scheduled, keep)?).await?;
    Ok(DatabaseStatus { last_backup: Some(Time(scheduled)), ..Default::default() })
}

fn new_password() -> Result<Secret> {
    let password = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
    Ok(Secret { string_data: Some([("password".into(), password)].into()), ..Default::default() })
}

fn service(db: &Database) -> Result<Service> {
    let ports = json!([{"name": "postgres", "port": 5432}, {"name": "metrics", "port": 9187}]);
    let metadata = json!({"name": host(db), "labels": labels(db)});
    Ok(from_value(json!({"metadata": metadata, "spec": {"selector": labels(db), "ports": ports}}))?)
}

fn stateful_set(db: &Database, tls: Option<Secret>) -> Result<StatefulSet> {
    let resources = json!({"requests": {"storage": format!("{}Gi", db.spec.size)}});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": resources});
    let spec = json!({
        "serviceName": host(db),
        "selector": {"matchLabels": labels(db)},
        "template": pod_template(db, tls)?,
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    });
    Ok(from_value(json!({"metadata": {"name": child_name::<StatefulSet>(db, "")}, "spec": spec}))?)
}

fn pod_template(db: &Database, tls: Option<Secret>) -> Result<PodTemplateSpec> {
    let postgres = json!({
        "name": "postgres",
        "image": format!("postgres:{}", db.spec.version),
        "env": [password(db, "POSTGRES_PASSWORD"), {"name": "PGDATA", "value": "/data/postgres"}],
        "readinessProbe": {"exec": {"command": ["pg_isready", "--host=localhost"]}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let exporter = json!({
        "name": "exporter",
        "image": std::env::var("EXPORTER_IMAGE").unwrap_or_else(|_| EXPORTER_IMAGE.into()),
        "env": [
            {"name": "DATA_SOURCE_NAME", "value": "postgres://postgres@localhost?sslmode=disable"}
        ],
    });
    let mut metadata = json!({"labels": labels(db)});
    metadata["labels"]["app.kubernetes.io/version"] = json!(db.spec.version);
    let mut template = json!({"metadata": metadata, "spec": {"containers": [postgres, exporter]}});
    if let Some(tls) = &tls {
        serve_tls(&mut template, tls)?;
    }
    let mut template = from_value(template)?;
    if let Some(tls) = &tls {
        restart_on(&mut template, tls);
    }
    if let Some(pod_override) = &db.spec.pod_override {
        pod_override.apply_to(&mut template)?;
    }
    Ok(template)
}

fn serve_tls(template: &mut Value, tls: &Secret) -> Result<()> {
    let has_certificate = tls.data.as_ref().is_some_and(|data| data.contains_key("tls.crt"));
    ensure!(has_certificate, Permanent::new(format!("Secret {} has no tls.crt", tls.name_any())));
    // PostgreSQL reads a key that root owns only through its group.
    template["spec"]["securityContext"] =
        json!({"fsGroup": 999, "fsGroupChangePolicy": "OnRootMismatch"});
    template["spec"]["volumes"] =
        json!([{"name": "tls", "secret": {"secretName": tls.name_any(), "defaultMode": 0o640}}]);
    let postgres = &mut template["spec"]["containers"][0];
    postgres["args"] =
        json!(["--ssl=on", "--ssl_cert_file=/tls/tls.crt", "--ssl_key_file=/tls/tls.key"]);
    postgres["volumeMounts"] =
        json!([postgres["volumeMounts"][0], {"name": "tls", "mountPath": "/tls"}]);
    Ok(())
}

fn migration(db: &Database) -> Result<Job> {
    let sql = "CREATE EXTENSION IF NOT EXISTS pgcrypto; ALTER EXTENSION pgcrypto UPDATE";
    let container = json!({
        "name": "migrate",
        "image": format!("postgres:{}", db.spec.version),
        "command": ["psql", "--host", host(db), "--username=postgres", "--command", sql],
        "env": [password(db, "PGPASSWORD")],
    });
    let spec = json!({"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}});
    Ok(from_value(json!({"metadata": {"name": child_name::<Job>(db, "migration")}, "spec": spec}))?)
}

fn backup_claim(db: &Database) -> String {
    child_name::<PersistentVolumeClaim>(db, "backups")
}

/// It starts as large as the database's volume. To keep more dumps, resize it.
fn new_backup_claim(db: &Database) -> Result<PersistentVolumeClaim> {
    let resources = json!({"requests": {"storage": format!("{}Gi", db.spec.size)}});
    Ok(from_value(json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": resources}}))?)
}

/// A dump gets its name only once it is whole, and older dumps go only after that. Restore one with
/// `pg_restore`.
fn dump(db: &Database, scheduled: Timestamp, keep: u8) -> Result<Job> {
    let script = r#"
        pg_dump --format=custom --file=/backups/partial
        mv /backups/partial "/backups/$SCHEDULED.dump"
        ls -r /backups/*.dump | tail -n "+$((KEEP + 1))" | xargs rm -f
    "#;
    let container = json!({
        "name": "dump",
        "image": format!("postgres:{}", db.spec.version),
        "command": ["sh", "-ec", script],
        "env": [
            password(db, "PGPASSWORD"),
            {"name": "PGHOST", "value": host(db)},
            {"name": "PGUSER", "value": "postgres"},
            {"name": "SCHEDULED", "value": scheduled.to_string()},
            {"name": "KEEP", "value": keep.to_string()},
        ],
        "volumeMounts": [{"name": "backups", "mountPath": "/backups"}],
    });
    let volume =
        json!({"name": "backups", "persistentVolumeClaim": {"claimName": backup_claim(db)}});
    let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": [volume]});
    // A later backup waits for this one, so it must not hang for ever.
    let spec = json!({"activeDeadlineSeconds": 6 * 3600, "template": {"spec": pod}});
    Ok(from_value(json!({"metadata": {"name": child_name::<Job>(db, "backup")}, "spec": spec}))?)
}

fn labels(db: &Database) -> Value {
    json!({"db.example.com/name": child_name::<StatefulSet>(db, "")})
}

fn host(db: &Database) -> String {
    child_name::<Service>(db, "")
}

fn password(db: &Database, variable: &str) -> Value {
    json!({
        "name": variable,
        "valueFrom": {"secretKeyRef": {"name": db.name_any(), "key": "password"}},
    })
}

#[tokio::main]
async fn main() -> ExitCode {
    let operator = Operator::new("db.example.com").crd::<Database>();
    operator.optional::<ServiceMonitor>().cli().await
}
