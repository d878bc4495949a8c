//! The `valkey` example with real servers, while a client keeps writing.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use kube::api::{WatchEvent, WatchParams};
use operator_tests::{
    node::{OperatorProcess, PATIENCE, TestNamespace, images, output},
    *,
};
use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};

const VALKEYS: &str = "/apis/example.com/v1/namespaces/NS/valkeys";
const SERVICES: &str = "/api/v1/namespaces/NS/services";
const PODS: &str = "/api/v1/namespaces/NS/pods";
const FIRST_IMAGE: &str = "local.test/valkey:first";
const NEXT_IMAGE: &str = "local.test/valkey:next";
const CRASHING_IMAGE: &str = "local.test/valkey:crashing";

/// Writes the keys 0, 1, 2 and so on through the Service, as a client that wants them kept.
struct Writer {
    address: String,
    password: String,
    /// Each key that a replica has acknowledged, and when.
    acknowledged: Mutex<Vec<(u64, Instant)>>,
    is_stopping: AtomicBool,
}

async fn connect(address: &str, password: &str) -> Result<MultiplexedConnection> {
    let limit = Some(Duration::from_secs(2));
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(limit).set_response_timeout(limit);
    let client = redis::Client::open(format!("redis://:{password}@{address}"))?;
    Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
}

impl Writer {
    async fn connect(&self) -> Result<MultiplexedConnection> {
        connect(&self.address, &self.password).await
    }

    async fn run(self: Arc<Self>) {
        let mut key = 0;
        while !self.is_stopping.load(Ordering::SeqCst) {
            // An error is the end of a connection, as at a switchover.
            let _ = self.write_until_it_fails(&mut key).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn write_until_it_fails(&self, key: &mut u64) -> Result<()> {
        let mut connection = self.connect().await?;
        while !self.is_stopping.load(Ordering::SeqCst) {
            *key += 1;
            redis::cmd("SET").arg(*key).arg(*key).exec_async(&mut connection).await?;
            let replicas: u8 =
                redis::cmd("WAIT").arg(1).arg(1000).query_async(&mut connection).await?;
            ensure!(replicas > 0, "no replica has the write");
            self.acknowledged.lock().push((*key, Instant::now()));
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Waits for further writes, and then checks that the primary has each acknowledged write.
    async fn check(&self, step: &str) {
        let wanted = self.acknowledged.lock().len() + 50;
        let has_written = async || (self.acknowledged.lock().len() >= wanted).then_some(());
        until_within(PATIENCE, step, has_written).await.unwrap();
        let keys: Vec<_> = self.acknowledged.lock().iter().map(|(key, _)| *key).collect();
        let mut connection = self.connect().await.unwrap();
        let found: usize =
            redis::cmd("EXISTS").arg(&keys).query_async(&mut connection).await.unwrap();
        assert_eq!(found, keys.len(), "writes are lost at: {step}");
    }

    fn longest_gap(&self) -> Duration {
        self.acknowledged.lock().windows(2).map(|pair| pair[1].1 - pair[0].1).max().unwrap()
    }
}

/// Each state of the objects of a kind from now on, and whether that state is the object's last.
async fn watch<K>(namespace: &TestNamespace) -> Arc<Mutex<Vec<(Value, bool)>>>
where
    K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    K: Clone + std::fmt::Debug + Serialize + serde::de::DeserializeOwned + Send + 'static,
{
    let api = Api::<K>::namespaced(namespace.client.clone(), &namespace.name);
    let list = api.list(&Default::default()).await.unwrap();
    let states = Arc::new(Mutex::new(Vec::from_iter(list.iter().map(|it| (json!(it), false)))));
    let noted = states.clone();
    let mut version = list.metadata.resource_version.unwrap();
    tokio::spawn(async move {
        loop {
            let mut events = Box::pin(api.watch(&WatchParams::default(), &version).await.unwrap());
            while let Some(event) = events.try_next().await.unwrap() {
                let is_last = matches!(event, WatchEvent::Deleted(_));
                if let WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) =
                    event
                {
                    version = it.resource_version().unwrap();
                    noted.lock().push((json!(it), is_last));
                }
            }
        }
    });
    states
}

fn is_up(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
}

/// The most members that were down at once. A member counts from when it is first up, and until it
/// is gone if its ordinal is `replicas` or more.
fn most_down(states: &[(Value, bool)], replicas: usize) -> usize {
    let mut members = std::collections::BTreeMap::new();
    let mut most = 0;
    for (pod, is_last) in states {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let ordinal: usize = name.rsplit('-').next().unwrap().parse().unwrap();
        if *is_last && ordinal >= replicas {
            members.remove(name);
        } else if members.contains_key(name) || is_up(pod) {
            members.insert(name, is_up(pod) && !is_last);
        }
        most = most.max(members.values().filter(|is_up| !**is_up).count());
    }
    most
}

fn switchovers(states: &[(Value, bool)]) -> usize {
    let of_primary = states.iter().filter(|(service, _)| service["metadata"]["name"] == "cache");
    let mut selectors: Vec<_> =
        of_primary.map(|(service, _)| &service["spec"]["selector"]).collect();
    selectors.dedup();
    selectors.len() - 1
}

struct Cluster {
    namespace: TestNamespace,
    operator: OperatorProcess,
}

impl Cluster {
    async fn start(image: &str) -> Self {
        images::valkey(image).unwrap();
        let namespace = TestNamespace::new().await;
        let operator = OperatorProcess::start(&namespace, env!("CARGO_BIN_EXE_valkey")).await;
        let cluster = Self { namespace, operator };
        cluster.create(image).await;
        cluster.until_ready().await;
        cluster
    }

    async fn create(&self, image: &str) {
        let mut valkey = documents(include_bytes!("../../valkey.yaml")).remove(0);
        valkey["spec"]["image"] = image.into();
        self.namespace.at(VALKEYS).create(valkey).await.unwrap();
    }

    async fn password(&self) -> String {
        let secrets =
            Api::<Secret>::namespaced(self.namespace.client.clone(), &self.namespace.name);
        let data = secrets.get("cache").await.unwrap().data;
        String::from_utf8(data.unwrap().remove("password").unwrap().0).unwrap()
    }

    /// Sends a command to one member, as a person would, again and again until it answers.
    async fn tell(&self, member: &str, command: &str) -> redis::Value {
        let send = async || -> Result<redis::Value> {
            let pod = self.namespace.pods().get(member).await?.context("no pod")?;
            let ip = pod["status"]["podIP"].as_str().context("no IP")?;
            let mut connection = connect(ip, &self.password().await).await?;
            let words: Vec<_> = command.split(' ').collect();
            Ok(redis::Cmd::new().arg(words).query_async(&mut connection).await?)
        };
        until_within(PATIENCE, command, async || send().await.ok()).await.unwrap()
    }

    async fn edit(&self, spec: Value) {
        self.namespace.at(VALKEYS).patch("cache", json!({"spec": spec})).await.unwrap();
    }

    async fn until_ready(&self) -> Value {
        let is_true = |db: &Value, kind| {
            let found = condition(db, kind);
            found["status"] == "True" && found["observedGeneration"] == db["metadata"]["generation"]
        };
        self.namespace
            .until(VALKEYS, "cache", |db| is_true(db, "Ready") && is_true(db, "Available"))
            .await
    }

    async fn primary(&self) -> String {
        self.until_ready().await["status"]["primary"].as_str().unwrap().to_owned()
    }

    /// Makes an edit, kills the operator once the first pod has come or begun to go, and waits for the end.
    async fn change(&mut self, spec: Value, replicas: usize) {
        let pods = watch::<Pod>(&self.namespace).await;
        let services = watch::<Service>(&self.namespace).await;
        let at_first = pods.lock().len();
        self.edit(spec.clone()).await;
        let has_begun = async || (pods.lock().len() > at_first).then_some(());
        until_within(PATIENCE, "the first pod to change", has_begun).await.unwrap();
        self.operator.kill_and_restart().await;
        self.until_ready().await;

        let now = self.namespace.pods().list().await.unwrap();
        assert!(now.len() == replicas && now.iter().all(is_up), "{spec}");
        assert!(most_down(&pods.lock(), replicas) <= 1, "{spec}");
        assert!(switchovers(&services.lock()) <= 1, "{spec}");
    }

    async fn uids(&self) -> Vec<Value> {
        let pods = self.namespace.pods().list().await.unwrap();
        pods.into_iter().map(|mut pod| pod["metadata"]["uid"].take()).collect()
    }
}

#[tokio::test]
async fn keeps_each_acknowledged_write_through_rolls_scaling_a_bad_image_and_a_failover() {
    let mut cluster = Cluster::start(FIRST_IMAGE).await;
    output(Command::new("ctr").args(["images", "tag", FIRST_IMAGE, NEXT_IMAGE])).unwrap();
    images::script(CRASHING_IMAGE, "exit 1").unwrap();

    let service = cluster.namespace.at(SERVICES).get("cache").await.unwrap().unwrap();
    let writer = Arc::new(Writer {
        address: service["spec"]["clusterIP"].as_str().unwrap().into(),
        password: cluster.password().await,
        acknowledged: Mutex::default(),
        is_stopping: AtomicBool::new(false),
    });
    let writing = tokio::spawn(writer.clone().run());
    writer.check("the start").await;

    for spec in [json!({"image": NEXT_IMAGE}), json!({"config": {"maxmemory": "128mb"}})] {
        let before = cluster.uids().await;
        cluster.change(spec.clone(), 3).await;
        assert!(cluster.uids().await.iter().all(|uid| !before.contains(uid)), "{spec}");
        writer.check(&spec.to_string()).await;
    }
    let before = cluster.uids().await;
    cluster.change(json!({"replicas": 5}), 5).await;
    writer.check("growth").await;
    // The shrink is hardest if the primary has to leave.
    let last = cluster.namespace.pods().get("cache-4").await.unwrap().unwrap();
    let mut failover = redis::cmd("FAILOVER");
    failover.arg("TO").arg(last["status"]["podIP"].as_str()).arg(6379);
    failover.exec_async(&mut writer.connect().await.unwrap()).await.unwrap();
    cluster.namespace.until(VALKEYS, "cache", |db| db["status"]["primary"] == "cache-4").await;
    writer.check("a switchover by hand").await;
    cluster.change(json!({"replicas": 3}), 3).await;
    writer.check("the shrink").await;
    assert_eq!(cluster.uids().await, before);

    cluster.edit(json!({"image": CRASHING_IMAGE})).await;
    let crashes =
        |db: &Value| condition(db, "Ready")["message"].to_string().contains("CrashLoopBackOff");
    cluster.namespace.until(VALKEYS, "cache", crashes).await;
    writer.check("a bad image").await;
    cluster.edit(json!({"image": NEXT_IMAGE})).await;
    let primary = cluster.primary().await;
    let kept = cluster.uids().await.into_iter().filter(|uid| before.contains(uid));
    assert_eq!(kept.count(), 2);
    writer.check("its rollback").await;
    let longest_gap = writer.longest_gap();

    let pod = cluster.namespace.until(PODS, &primary, is_up).await;
    cluster.namespace.kill_container(&pod).await;
    cluster.namespace.until(VALKEYS, "cache", |db| db["status"]["primary"] != *primary).await;
    writer.check("a killed primary").await;
    cluster.until_ready().await;

    writer.is_stopping.store(true, Ordering::SeqCst);
    writing.await.unwrap();
    let count = writer.acknowledged.lock().len();
    println!(
        "{count} writes; the longest gap was {longest_gap:?}, and {:?} with the failover",
        writer.longest_gap()
    );
    assert!(count >= 1000 && writer.longest_gap() <= Duration::from_secs(15));
}

#[tokio::test]
async fn takes_no_server_for_the_primary_on_a_guess() {
    let image = "local.test/valkey:other";
    let cluster = Cluster::start(image).await;
    cluster.tell("cache-0", "SET kept yes").await;
    let has_it = async |member| cluster.tell(member, "EXISTS kept").await == redis::Value::Int(1);

    // A replica that is made a primary by mistake goes back to following.
    cluster.tell("cache-2", "REPLICAOF NO ONE").await;
    let follows = async || {
        let role = format!("{:?}", cluster.tell("cache-2", "ROLE").await);
        (role.contains("connected") && has_it("cache-1").await).then_some(())
    };
    until_within(PATIENCE, "cache-2 to follow", follows).await.unwrap();
    assert_eq!(cluster.primary().await, "cache-0");

    // The Service goes with the Valkey, and with it the record of who has the newest data.
    cluster.namespace.at(VALKEYS).delete("cache").await.unwrap();
    let is_gone = async || {
        let services = cluster.namespace.at(SERVICES).list().await.unwrap();
        (services.is_empty() && cluster.uids().await.is_empty()).then_some(())
    };
    until_within(PATIENCE, "the children to go", is_gone).await.unwrap();
    cluster.create(image).await;
    let asks = |db: &Value| condition(db, "Available")["message"].to_string().contains("no one");
    cluster.namespace.until(VALKEYS, "cache", asks).await;
    cluster.tell("cache-1", "REPLICAOF NO ONE").await;
    assert_eq!(cluster.primary().await, "cache-1");
    assert!(has_it("cache-0").await);
}
