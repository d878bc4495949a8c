//! The attributes that make a function a handler. A function can have several of them.
//!
//! A handler is an `async fn`. If it is about an object, its first parameter is a reference to that
//! object, and the parameter's type names the resource. The other parameters are
//! [extractors](crate::extract), in any order.
//!
//! Unless its attribute says otherwise, a handler returns nothing, or a `Serialize` value to merge
//! into `.status`. A handler that can fail returns that in a `Result`.
//!
//! ```
//! # use operator_runtime::prelude::*;
//! // Three strings name a resource that has no Rust type.
//! #[on::create("velero.io", "v1", "backups", labels = "tier=gold")]
//! #[on::resume("velero.io", "v1", "backups", labels = "tier=gold")]
//! async fn seen(backup: &DynamicObject) {
//!     tracing::info!("phase: {}", backup.data["status"]["phase"]);
//! }
//! ```
//!
//! The manual's `docs/reference.md` lists the options and the extractors that each attribute takes.

/// Runs once for each object, the first time that the object matches the handler's filters.
///
/// An object that is created again under the same name has a new UID, and counts as a new object.
/// An object's create handlers run one after another, and its update handlers, timers and daemons
/// wait until they have finished. A create handler that a new release adds runs for existing
/// objects too.
///
/// ```
/// # use k8s_openapi::api::core::v1::Namespace;
/// # use operator_runtime::prelude::*;
/// # async fn open_account(_name: &str, _token: &str) -> Result<String> { Ok(String::new()) }
/// #[on::create(labels = "billed", retries = 5, timeout = "30s")]
/// async fn enroll(namespace: &Namespace, attempt: Attempt, edit: Edit) -> Result<()> {
///     let account = open_account(&namespace.name_any(), attempt.idempotency_key()).await?;
///     edit.annotation("example.com/account", account);
///     Ok(())
/// }
/// ```
pub use operator_macros::create;

/// Runs when an object's labels or annotations change, or any part outside metadata and status.
///
/// With `field`, it runs only when that field changes, and the field may be in the status. It does
/// not run at creation, and edits that come close together may be seen as one edit.
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # use operator_runtime::prelude::*;
/// #[on::update(field = "spec.template")]
/// async fn audit(_deployment: &Deployment, diff: Diff, events: Events) {
///     for change in &diff {
///         events.normal("TemplateChanged", change.path());
///     }
/// }
/// ```
pub use operator_macros::update;

/// Runs when a field appears, changes or is removed, and for a new object that has the field.
///
/// The options `old` and `new` narrow it to changes from or to a certain value.
///
/// ```
/// # use k8s_openapi::api::core::v1::Pod;
/// # use operator_runtime::prelude::*;
/// #[on::field(field = "status.phase", new = "Failed")]
/// async fn flag(_pod: &Pod, edit: Edit) {
///     edit.label("example.com/triage", "pending");
/// }
/// ```
pub use operator_macros::field;

/// Runs when an object is being deleted. A finalizer makes the deletion wait for the handler.
///
/// It runs even if a create handler has failed. If the delete handler fails for good, the finalizer
/// stays, unless `errors = "ignore"`. With `optional = true` no finalizer is added. With
/// `unmatched = true` the handler also runs when the object stops matching its filters.
///
/// ```
/// # use k8s_openapi::api::core::v1::Service;
/// # use operator_runtime::prelude::*;
/// # struct Dns;
/// # impl Dns { async fn remove(&self, _host: &str) -> Result<()> { Ok(()) } }
/// #[on::delete(labels = "publish", unmatched = true)]
/// async fn withdraw(service: &Service, dns: State<Dns>) -> Result<()> {
///     dns.remove(&service.name_any()).await
/// }
/// ```
pub use operator_macros::delete;

/// Runs at start, for each existing object that has no create handler still due.
///
/// With leader election, it runs each time a replica takes over. Put it on the same function as
/// `on::create` to rebuild what lives only in memory.
///
/// ```
/// # use k8s_openapi::api::networking::v1::Ingress;
/// # use operator_runtime::prelude::*;
/// # struct Router;
/// # impl Router { fn add(&self, _ingress: &Ingress) {} }
/// #[on::create]
/// #[on::resume]
/// async fn route(ingress: &Ingress, router: State<Router>) {
///     router.add(ingress);
/// }
/// ```
pub use operator_macros::resume;

/// Runs for every watch event. It stores no progress on the object, and is never retried.
///
/// ```
/// # use k8s_openapi::api::core::v1::Node;
/// # use operator_runtime::prelude::*;
/// use operator_runtime::extract::EventKind;
///
/// #[on::event]
/// async fn log_departures(node: &Node, attempt: Attempt) {
///     if attempt.cause() == Cause::Event(EventKind::Deleted) {
///         tracing::info!("{} has left", node.name_any());
///     }
/// }
/// ```
pub use operator_macros::event;

/// Runs at start, and whenever the object, one of its children or a watched object changes.
///
/// It stores no progress on the object, so it must be safe to repeat. To run again later, return
/// [`Requeue`](crate::Requeue), alone or as `(status, Requeue)`. A field of the status that it
/// has returned before and now omits is removed. With `while_deleting`, it also runs while a
/// deletion waits for a delete handler.
///
/// ```
/// # use k8s_openapi::api::core::v1::{ConfigMap, Service};
/// # use operator_runtime::prelude::*;
/// # use std::time::Duration;
/// #[on::reconcile(labels = "publish")]
/// async fn publish(service: &Service, maps: Children<ConfigMap>) -> Result<Requeue> {
///     let spec = service.spec.as_ref().context("the Service has no spec")?;
///     let address = spec.cluster_ip.as_deref().unwrap_or("None");
///     let map = json!({"metadata": {"name": service.name_any()}, "data": {"address": address}});
///     maps.apply(serde_json::from_value(map)?).await?;
///     Ok(Requeue::after(Duration::from_secs(600)))
/// }
/// ```
pub use operator_macros::reconcile;

/// Runs for each object at an `interval`, or as a cron expression says: `cron`, or the
/// one in each object's `cron_field`.
///
/// An object's ticks never overlap, and a tick that changes nothing writes nothing.
///
/// ```
/// # use k8s_openapi::api::core::v1::Service;
/// # use operator_runtime::prelude::*;
/// # async fn answers(_service: &Service) -> bool { true }
/// #[on::timer(interval = "30s", timeout = "5s")]
/// async fn check(service: &Service, edit: Edit) {
///     let reachable = answers(service).await;
///     edit.annotation("example.com/reachable", reachable.to_string());
/// }
/// ```
pub use operator_macros::timer;

/// Runs as one task for each object, beside the other handlers, while the object matches.
///
/// The object gets the finalizer, and the daemon is restarted after an error. Once
/// [`Stop`](crate::extract::Stop) is set, the daemon has `grace` (10 s) to end before it is
/// cancelled.
///
/// ```
/// # use k8s_openapi::api::core::v1::Pod;
/// # use operator_runtime::prelude::*;
/// # use std::time::Duration;
/// # async fn ship_logs(_pod: &Pod) -> Result<()> { Ok(()) }
/// #[on::daemon(labels = "ship-logs", grace = "5s")]
/// async fn ship(pod: &Pod, stop: Stop) -> Result<()> {
///     while stop.sleep(Duration::from_secs(10)).await {
///         ship_logs(pod).await?;
///     }
///     Ok(())
/// }
/// ```
pub use operator_macros::daemon;

/// Runs as one task on each replica that handles objects, to [`Wake`](crate::extract::Wake)
/// reconcilers for events from outside the cluster.
///
/// It returns nothing, and is restarted with back-off after any error or panic. If it takes
/// [`Stop`](crate::extract::Stop), it has `grace` (10 s) to end.
///
/// ```
/// # use k8s_openapi::api::core::v1::PersistentVolume;
/// # use operator_runtime::prelude::*;
/// # struct Cloud;
/// # impl Cloud { async fn next_changed_disk(&self) -> Result<String> { Ok(String::new()) } }
/// #[on::source]
/// async fn disks(cloud: State<Cloud>, volumes: Wake<PersistentVolume>) -> Result<()> {
///     loop {
///         volumes.object(cloud.next_changed_disk().await?);
///     }
/// }
/// ```
pub use operator_macros::source;

/// Keeps an in-memory index, which handlers read with [`Index<the_fn>`](crate::extract::Index).
///
/// It returns a `(key, value)` pair, or an `Option`, `Vec`, map or `Result` of them. The watch
/// waits for the function, so keep the function quick.
///
/// ```
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// # use operator_runtime::prelude::*;
/// #[on::index]
/// async fn pods_by_node(pod: &Pod) -> Option<(String, String)> {
///     Some((pod.spec.as_ref()?.node_name.clone()?, pod.name_any()))
/// }
///
/// #[on::field(field = "spec.unschedulable", new = true)]
/// async fn cordoned(node: &Node, pods: Index<pods_by_node>, events: Events) {
///     events.normal("Cordoned", format!("{} pods remain", pods.get(&node.name_any()).len()));
/// }
/// ```
pub use operator_macros::index;

/// Runs after login and before any watch; what it returns becomes a
/// [`State`](crate::extract::State).
///
/// It is retried like any handler. If it fails for good, the operator stops.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # struct Pool;
/// # impl Pool { async fn open(_url: &str) -> Result<Self> { Ok(Self) } }
/// #[on::startup(deadline = "2m")]
/// async fn connect() -> Result<Pool> {
///     let url = std::env::var("DATABASE_URL").context(Permanent::new("set DATABASE_URL"))?;
///     Pool::open(&url).await
/// }
/// ```
pub use operator_macros::startup;

/// Runs once at shutdown, after the other handlers have ended, if start-up had finished.
///
/// It returns nothing, and its `timeout` is 10 s.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # struct Pool;
/// # impl Pool { async fn close(&self) {} }
/// #[on::cleanup]
/// async fn disconnect(pool: State<Pool>) {
///     pool.close().await;
/// }
/// ```
pub use operator_macros::cleanup;

/// Supplies [`Credentials`](crate::Credentials) at start, before they expire, and when they are
/// refused.
///
/// They replace the kubeconfig's user. An operator has at most one such handler.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use std::time::Duration;
/// # struct Vault;
/// # impl Vault { async fn token(&self) -> Result<String> { Ok(String::new()) } }
/// #[on::login]
/// async fn login(vault: State<Vault>) -> Result<Credentials> {
///     Ok(Credentials::token(vault.token().await?).expires_in(Duration::from_secs(900)))
/// }
/// ```
pub use operator_macros::login;

/// Returns a value that `/healthz` shows under the function's name.
///
/// An error is shown in place of the value, and never makes `/healthz` fail. The handler's
/// `timeout` is 5 s.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # struct Pool;
/// # impl Pool { fn size(&self) -> u32 { 0 } }
/// #[on::probe]
/// async fn connections(pool: State<Pool>) -> u32 {
///     pool.size()
/// }
/// ```
pub use operator_macros::probe;

/// Answers as a validating webhook, by default for `CREATE` and `UPDATE`.
///
/// It returns nothing. [`Permanent`](crate::Permanent) denies the request with its message, and any
/// other error follows `failure_policy`.
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # use operator_runtime::prelude::*;
/// #[on::validate(field = "spec.replicas")]
/// async fn limit(deployment: &Deployment) -> Result<()> {
///     let replicas = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
///     ensure!(replicas <= 50, Permanent::new("at most 50 replicas"));
///     Ok(())
/// }
///
/// // `kubectl scale` goes through a subresource, so the operator does not start without this one.
/// #[on::validate("apps", "v1", "deployments", subresource = "scale")]
/// async fn limit_scale(scale: &DynamicObject) -> Result<()> {
///     let replicas = scale.data["spec"]["replicas"].as_u64();
///     ensure!(replicas <= Some(50), Permanent::new("at most 50 replicas"));
///     Ok(())
/// }
/// ```
#[cfg(feature = "webhooks")]
pub use operator_macros::validate;

/// Answers as a mutating webhook: its [`Edit`](crate::extract::Edit) changes the object before it
/// is stored.
///
/// It returns nothing, and can deny a request as `on::validate` does.
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # use operator_runtime::prelude::*;
/// #[on::mutate(operations = ["CREATE"])]
/// async fn sign(_deployment: &Deployment, review: Review, edit: Edit) {
///     edit.annotation("example.com/created-by", review.user());
/// }
/// ```
#[cfg(feature = "webhooks")]
pub use operator_macros::mutate;

/// Converts one version of a custom resource to another, as a conversion webhook.
///
/// The function need not be async. Each version needs a chain of functions to the stored version
/// and a chain back. The metadata is copied for you. If the function returns no status, the status
/// fields that both versions have are copied too.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # mod v1 {
/// #     use operator_runtime::prelude::*;
/// #     #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
/// #     #[kube(group = "example.com", version = "v1", kind = "Backup")]
/// #     pub struct BackupSpec { pub days: u32 }
/// # }
/// # mod v2 {
/// #     use operator_runtime::prelude::*;
/// #     #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
/// #     #[kube(group = "example.com", version = "v2", kind = "Backup")]
/// #     pub struct BackupSpec { pub keep_days: u32 }
/// # }
/// #[on::convert]
/// fn up(backup: &v1::Backup) -> v2::Backup {
///     v2::Backup::new(&backup.name_any(), v2::BackupSpec { keep_days: backup.spec.days })
/// }
///
/// #[on::convert]
/// fn down(backup: &v2::Backup) -> v1::Backup {
///     v1::Backup::new(&backup.name_any(), v1::BackupSpec { days: backup.spec.keep_days })
/// }
/// # fn main() {}
/// ```
#[cfg(feature = "webhooks")]
pub use operator_macros::convert;
