// Runs a replicated Valkey for each `Valkey`: one primary and its replicas, and a Service that follows
// the primary. Members restart one at a time, the primary last and after a switchover, and a second
// reconciler promotes a replica if the primary dies.
//
// Each server starts as the replica of nobody, and only this operator makes a primary. So a member
// that comes back never takes writes by itself.
//
// It does not protect against:
// - The loss of a write that no replica has. A client that needs more follows each write by `WAIT 1`.
// - The loss of such a write too, if the primary and a replica fail together, or if all members crash
//   within a second of it.
// - An outage if the primary dies while no operator runs, or while a replica does not answer. The
//   failover waits until the operator has heard from each replica.
// - A bad setting in `config`, which also reaches an old member if its container restarts.
// - Clients that are cut off together with an old primary, and write to it without `WAIT`.
// - Eavesdropping, since it has no TLS, and mistakes, since it takes no backups.

#[path = "valkey/objects.rs"]
mod objects;
#[path = "valkey/server.rs"]
mod server;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        core::v1::{ConfigMap, Pod, Secret, Service},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use operator_runtime::{
    prelude::*,
    workloads::{Member, PodOverride, Window, child_name},
};

use self::server::{Server, Servers};

/// How often the servers are asked who leads. A server can hang without any change of its pod.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Valkey servers. Clients reach the primary at `status.endpoint`, with the key `password` of the
/// Secret that has the same name as this object.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Valkey", namespaced, status = "ValkeyStatus")]
#[kube(printcolumn = r#"{"name": "Primary", "type": "string", "jsonPath": ".status.primary"}"#)]
#[serde(rename_all = "camelCase")]
struct ValkeySpec {
    /// The number of servers, the primary included.
    #[schemars(range(min = 1, max = 15))]
    replicas: u16,
    /// The size of each server's volume, in GiB. It can only grow.
    #[schemars(range(min = 1))]
    size: u32,
    #[serde(default = "default_image")]
    image: String,
    /// Settings for valkey.conf, such as `maxmemory`. A change restarts the servers.
    #[serde(default)]
    config: BTreeMap<String, String>,
    /// A strategic merge patch for the servers' pods, such as for their resources or their nodes.
    pod_override: Option<PodOverride>,
    /// When a new release of the operator may restart the servers. The default is at any time.
    window: Option<Window>,
}

fn default_image() -> String {
    "valkey/valkey:9".into()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
struct ValkeyStatus {
    endpoint: Option<String>,
    /// The pod that takes the writes.
    primary: Option<String>,
    conditions: Option<Vec<Condition>>,
}

#[on::reconcile(condition = "Ready", plannable)]
async fn serve(
    db: &Valkey,
    secrets: Children<Secret>,
    maps: Children<ConfigMap>,
    services: Children<Service>,
    budgets: Children<PodDisruptionBudget>,
    members: Members,
) -> Result<()> {
    // The volumes outlive the Valkey, so their password must too.
    let secret = secrets.keeping().ensure(db.name_any(), objects::new_password).await?;
    let config = maps.apply(objects::config_map(db)?).await?;
    services.apply(objects::headless_service(db)?).await?;
    budgets.apply(objects::disruption_budget(db)?).await?;
    let members = members.within(db.spec.window.as_ref());
    let set = members.apply(objects::stateful_set(db, &config)?).await?;

    let primary = recorded_primary(db, &services);
    if let Some(member) = set.next_to_stop(|pod| pod.metadata.name == primary).await? {
        let servers = Servers::ask(set.pods(), &secret).await?;
        make_way_for(&member, db, &servers, primary.as_deref()).await?;
        member.stop().await?;
    }
    set.require_ready()
}

/// Returns once the others can do without `member`. A probe lags, so this asks the servers themselves.
async fn make_way_for(
    member: &Member,
    db: &Valkey,
    servers: &Servers,
    recorded: Option<&str>,
) -> Result<()> {
    let wait = |why: String| Waiting::new(why).after(HEARTBEAT);
    let name = member.pod().name_any();
    if !member.is_leaving() && servers.get(&name).is_none() {
        // Its server is down, and a restart may be what brings it back.
        return Ok(());
    }
    ensure!(servers.switching_over().is_none(), wait("a switchover is under way".into()));
    // Without a primary, this member may be the only one that has the latest writes.
    let primary = servers.primary(recorded).filter(|primary| Some(&*primary.name) == recorded);
    let primary = primary.context(wait("the Service has no primary".into()))?;
    if member.is_ready()
        && let Some(other) = servers.one_that_is_not_following(primary)
    {
        bail!(wait(format!("{other} does not follow the primary yet")));
    }
    if primary.name != name {
        return Ok(());
    }
    // The servers come by ordinal, so the first ones are those that stay.
    let mut staying = servers.answering().take(db.spec.replicas.into());
    let Some(successor) = staying.find(|server| server.name != primary.name) else {
        // A single server has no successor, so writes fail while it restarts.
        return Ok(());
    };
    primary.hand_over_to(successor).await?;
    bail!(wait(format!("{} is taking over", successor.name)))
}

/// Keeps one primary, has the other servers follow it, and points the Service at it.
#[on::reconcile(condition = "Available", while_deleting)]
async fn lead(
    db: &Valkey,
    secrets: Children<Secret>,
    services: Children<Service>,
    members: Members,
    events: Events,
) -> Result<(ValkeyStatus, Requeue)> {
    let pods = members.pods(child_name::<StatefulSet>(db, "")).await?;
    let secret = secrets.get(db.name_any()).context(Waiting::new("there is no password yet"))?;
    let servers = Servers::ask(&pods, &secret).await?;
    if let Some(server) = servers.switching_over() {
        if servers.has_lost_its_successor(server) {
            server.call_off_switchover().await?;
        }
        bail!(Waiting::new("a switchover is under way").after(HEARTBEAT / 10));
    }

    let recorded = recorded_primary(db, &services);
    let Some(primary) = servers.primary(recorded.as_deref()) else {
        let chosen = choose_primary(db, &pods, &secret, recorded.as_deref()).await?;
        // The Service comes first: it is how the next call knows who was chosen.
        services.apply(objects::primary_service(db, &chosen.name)?).await?;
        chosen.promote().await?;
        events.normal("Promoted", format!("{} is the primary", chosen.name));
        bail!(Waiting::new(format!("{} is taking over", chosen.name)).after(HEARTBEAT / 10));
    };
    let service = services.apply(objects::primary_service(db, &primary.name)?).await?;
    for server in servers.answering().filter(|server| server.name != primary.name) {
        server.follow(primary).await?;
    }
    let endpoint = format!(
        "{}.{}.svc:{}",
        service.name_any(),
        db.namespace().unwrap_or_default(),
        server::PORT
    );
    let status = ValkeyStatus {
        endpoint: Some(endpoint),
        primary: Some(primary.name.clone()),
        conditions: None,
    };
    Ok((status, Requeue::after(HEARTBEAT)))
}

/// The server that has the most of the last primary's writes.
async fn choose_primary(
    db: &Valkey,
    pods: &[Pod],
    secret: &Secret,
    last_primary: Option<&str>,
) -> Result<Server> {
    let wait = |why: &str| Waiting::new(format!("there is no primary, and {why}")).after(HEARTBEAT);
    let ask_all = async || -> Result<Servers> {
        let servers = Servers::ask(pods, secret).await?;
        // An acknowledged write may be on one replica only, and that may be the silent one.
        let silence = servers.why_one_is_silent(&child_name::<StatefulSet>(db, ""), last_primary);
        if let Some(why) = silence {
            bail!(wait(&why));
        }
        let is_led = servers.primary(last_primary).is_some() || servers.switching_over().is_some();
        ensure!(!is_led, wait("one is just taking over"));
        Ok(servers)
    };
    let servers = ask_all().await?;
    let Some(last_primary) = last_primary else {
        // A new Valkey, or one that was deleted and has come back to its volumes.
        let is_any_as_good = pods.len() == 1 || servers.answering().all(Server::is_empty);
        let first = servers.answering().next().filter(|_| is_any_as_good);
        return first.cloned().context(wait(
            "no record of the last: run `valkey-cli replicaof no one` in the pod with the newest data",
        ));
    };
    // A primary that is only slow, or out of the operator's reach, still has its replicas.
    ensure!(
        servers.get(last_primary).is_some() || !servers.answering().any(Server::is_in_sync),
        wait(&format!("the replicas still hear from {last_primary}"))
    );
    // From here on the old primary gets no write acknowledged, so the offsets are final.
    for server in servers.answering() {
        server.follow_nobody().await?;
    }
    let servers = ask_all().await?;

    // A server that has restarted has its data but no offset. If all have, the last primary has the most.
    let current = servers.answering().filter(|server| !servers.has_been_succeeded(server));
    let best = current.max_by_key(|it| (it.offset(), it.name == last_primary, Reverse(&it.name)));
    let best = best.filter(|best| best.offset() > 0 || best.name == last_primary);
    best.cloned().context(wait(&format!("only {last_primary} is known to have all the data")))
}

/// The pod that the Service sends clients to.
fn recorded_primary(db: &Valkey, services: &Children<Service>) -> Option<String> {
    services.get(child_name::<Service>(db, ""))?.spec?.selector?.remove(objects::POD_NAME_LABEL)
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("valkey.example.com").crd::<Valkey>().cli().await
}
