// Asks the Valkey servers how they are, and tells them whom to follow.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, Secret};
use operator_runtime::prelude::*;
use redis::{AsyncConnectionConfig, InfoDict, aio::MultiplexedConnection};

pub const PORT: u16 = 6379;
/// A host name that never resolves. Its replica takes no write, and keeps its data.
pub const NOBODY: &str = "nobody.invalid";
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long a switchover may hold up the clients' writes while the successor catches up.
const SWITCHOVER_MILLISECONDS: &str = "5000";

/// Each member's pod, by ordinal, with its server, or why that has not answered.
pub struct Servers(Vec<(String, Result<Server>)>);

#[derive(Clone)]
pub struct Server {
    /// The name of its pod.
    pub name: String,
    ip: String,
    /// Its answer to `INFO replication keyspace`.
    info: InfoDict,
    connection: MultiplexedConnection,
}

impl Servers {
    pub async fn ask(pods: &[Pod], secret: &Secret) -> Result<Self> {
        let password = secret.data.as_ref().and_then(|data| data.get("password"));
        let password = str::from_utf8(&password.context("the Secret has no password")?.0)?;
        let ask = async |pod: &Pod| (pod.name_any(), Server::ask(pod, password).await);
        Ok(Self(join_all(pods.iter().map(ask)).await))
    }

    pub fn answering(&self) -> impl Iterator<Item = &Server> {
        self.0.iter().filter_map(|(_, server)| server.as_ref().ok())
    }

    pub fn get(&self, name: &str) -> Option<&Server> {
        self.answering().find(|server| server.name == name)
    }

    /// The recorded primary, or the server that it has handed over to. Any other server that calls
    /// itself a primary, such as after a `REPLICAOF NO ONE` by mistake, lacks the clients' writes.
    pub fn primary(&self, recorded: Option<&str>) -> Option<&Server> {
        let mut primaries = self.answering().filter(|server| server.text("role") == "master");
        let Some(recorded) = recorded else {
            return primaries.max_by_key(|server| server.number("connected_slaves"));
        };
        let recorded = self.get(recorded)?;
        primaries.find(|it| it.name == recorded.name || it.ip == recorded.text("master_host"))
    }

    /// The primary that is handing over.
    pub fn switching_over(&self) -> Option<&Server> {
        self.answering().find(|server| server.text("master_failover_state") != "no-failover")
    }

    /// Once the successor has caught up, the timeout is off, and the server would wait for ever.
    pub fn has_lost_its_successor(&self, server: &Server) -> bool {
        server.text("master_failover_state") == "failover-in-progress"
            && self.answering().all(|other| other.ip != server.text("master_host"))
    }

    /// Whether another server has the writes of a later primary. Offsets do not compare across those.
    pub fn has_been_succeeded(&self, server: &Server) -> bool {
        self.answering().any(|other| other.text("master_replid2") == server.text("master_replid"))
    }

    /// Why a member other than `excused` has not answered. A gap in the ordinals is one too.
    pub fn why_one_is_silent(&self, set_name: &str, excused: Option<&str>) -> Option<String> {
        let highest = self.0.last().and_then(|(name, _)| name.rsplit('-').next()?.parse().ok());
        let names = (0..=highest.unwrap_or(0_u16)).map(|ordinal| format!("{set_name}-{ordinal}"));
        names.filter(|name| Some(&**name) != excused).find_map(|name| {
            match self.0.iter().find(|(pod, _)| *pod == name) {
                Some((_, Ok(_))) => None,
                Some((_, Err(error))) => Some(format!("{name} does not answer: {error}")),
                None => Some(format!("{name} has no pod")),
            }
        })
    }

    pub fn one_that_is_not_following(&self, primary: &Server) -> Option<&str> {
        let follows =
            |server: &Server| server.is_in_sync() && server.text("master_host") == primary.ip;
        let mut replicas = self.0.iter().filter(|(name, _)| *name != primary.name);
        replicas.find(|(_, server)| !server.as_ref().is_ok_and(follows)).map(|(name, _)| &**name)
    }
}

impl Server {
    async fn ask(pod: &Pod, password: &str) -> Result<Self> {
        let ip =
            pod.status.as_ref().and_then(|status| status.pod_ip.clone()).context("it has no IP")?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        let client = redis::Client::open((ip.as_str(), PORT))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::cmd("AUTH").arg(password).exec_async(&mut connection).await?;
        // A server that is still loading its data answers `INFO`, but not this.
        redis::cmd("DBSIZE").exec_async(&mut connection).await?;
        let sections = ["replication", "keyspace"];
        let info = redis::cmd("INFO").arg(&sections).query_async(&mut connection).await?;
        Ok(Self { name: pod.name_any(), ip, info, connection })
    }

    fn text(&self, field: &str) -> String {
        self.info.get(field).unwrap_or_default()
    }

    fn number(&self, field: &str) -> u64 {
        self.info.get(field).unwrap_or_default()
    }

    pub fn is_in_sync(&self) -> bool {
        self.text("master_link_status") == "up"
    }

    pub fn is_empty(&self) -> bool {
        !self.info.keys().any(|field| field.starts_with("db"))
    }

    /// How much of a primary's writes it has received since it started.
    pub fn offset(&self) -> u64 {
        self.number("master_repl_offset")
    }

    pub async fn follow(&self, primary: &Server) -> Result<()> {
        if self.text("master_host") == primary.ip {
            return Ok(());
        }
        self.send(&["REPLICAOF", &primary.ip, &PORT.to_string()]).await
    }

    pub async fn follow_nobody(&self) -> Result<()> {
        self.send(&["REPLICAOF", NOBODY, &PORT.to_string()]).await
    }

    pub async fn promote(&self) -> Result<()> {
        self.send(&["REPLICAOF", "NO", "ONE"]).await
    }

    /// The server holds up the writes until `successor` has them all, and then follows it.
    pub async fn hand_over_to(&self, successor: &Server) -> Result<()> {
        self.send(&[
            "FAILOVER",
            "TO",
            &successor.ip,
            &PORT.to_string(),
            "TIMEOUT",
            SWITCHOVER_MILLISECONDS,
        ])
        .await
    }

    pub async fn call_off_switchover(&self) -> Result<()> {
        self.send(&["FAILOVER", "ABORT"]).await
    }

    async fn send(&self, command: &[&str]) -> Result<()> {
        let sent = redis::Cmd::new().arg(command).exec_async(&mut self.connection.clone()).await;
        sent.with_context(|| format!("{} has refused {}", self.name, command[0]))
    }
}
