//! Operators for tests that need a whole process. `FIXTURE` names the module to run.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_tests::*;
use tokio::signal::unix::{SignalKind, signal};

mod plain {
    use super::*;

    #[on::create]
    #[on::update(field = "spec.size")]
    async fn copy(widget: &Widget, attempt: Attempt) -> Value {
        tracing::info!(key = attempt.idempotency_key(), "handling size {}", widget.spec.size);
        match &*widget.spec.mode {
            "slow" => tokio::time::sleep(Duration::from_secs(2)).await,
            "hang" => std::future::pending().await,
            "block" => std::thread::sleep(Duration::from_secs(600)),
            _ => {}
        }
        json!({"size": widget.spec.size})
    }
}

mod asking {
    use super::*;

    #[on::startup]
    async fn ask(client: Client) -> Result<()> {
        Ok(Api::<ConfigMap>::default_namespaced(client).get_opt("absent").await.map(drop)?)
    }
}

/// Its calls overlap with another replica's only if the election has failed.
mod exclusive {
    use super::*;

    #[on::timer(interval = "50ms")]
    async fn hold(widget: &Widget) -> Value {
        let file = std::path::Path::new(&std::env::var("LOCKS").unwrap()).join(widget.name_any());
        let file = std::fs::File::create(file).unwrap();
        if file.try_lock().is_err() {
            tracing::error!("two replicas handle it");
        }
        tokio::time::sleep(Duration::from_millis(400)).await;
        json!({"by": std::process::id()})
    }
}

/// A CRD, a finalizer and a webhook: all that an installation can leave behind.
mod shipped {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(
        group = "ship.example.com",
        version = "v1",
        kind = "Box",
        root = "Parcel",
        plural = "boxes",
        namespaced
    )]
    pub struct ParcelSpec {
        /// Text like {{ .Values.image }}, {{{ or {{- end }} stays
        ///
        /// ---
        /// text.
        size: u32,
    }

    #[on::create]
    async fn pack(_parcel: &Parcel, edit: Edit) {
        edit.label("packed", "yes");
    }

    #[on::delete]
    async fn unpack(_parcel: &Parcel) {}

    #[on::validate]
    async fn weigh(parcel: &Parcel) -> Result<()> {
        ensure!(parcel.spec.size <= 100, Permanent::new("too large"));
        Ok(())
    }

    /// The next release has another field.
    pub mod next {
        use super::*;

        #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
        #[kube(
            group = "ship.example.com",
            version = "v1",
            kind = "Box",
            root = "Parcel",
            plural = "boxes",
            namespaced
        )]
        pub struct ParcelSpec {
            size: u32,
            colour: Option<String>,
        }
    }
}

mod flags {
    use super::*;

    #[on::startup]
    async fn greet(flags: State<Flags>) {
        tracing::info!("the region is {}", flags.region);
    }

    #[on::event(labels = "app=db")]
    async fn idle(_widget: &Widget) {}
}

mod busy {
    use super::*;

    /// Keeps 200 requests in flight until the Widget is labelled.
    #[on::create(retries = 0)]
    async fn hammer(widget: &Widget, client: Client) -> Result<Value> {
        let widgets = Api::<Widget>::namespaced(client, &widget.namespace().unwrap());
        let name = widget.name_any();
        while futures::future::try_join_all((0..200).map(|_| widgets.get(&name))).await?[0]
            .labels()
            .is_empty()
        {
            tracing::info!("a round is done");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(json!({"done": true}))
    }
}

mod login {
    use super::*;

    #[on::login]
    async fn from_a_vault() -> Result<Credentials> {
        let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set"));
        tracing::info!("asking the vault");
        let credentials = Credentials::token(variable("TOKEN")?).expires_in(Duration::from_secs(2));
        Ok(credentials
            .server(variable("SERVER")?)
            .certificate_authority(std::fs::read(variable("CA")?)?))
    }
}

mod careless {
    use super::*;

    /// Goes wrong in the way that the Secret's name says, each time with its value in hand.
    #[on::create]
    #[on::update]
    async fn spill(
        secret: &Secret,
        client: Client,
        diff: Diff,
        _old: Old<Secret>,
        edit: Edit,
        events: Events,
        steps: Steps,
    ) -> Result<()> {
        let value = String::from_utf8(secret.data.as_ref().unwrap()["key"].0.clone())?;
        tracing::info!("{diff:?} {edit:?}");
        let secrets = Api::<Secret>::namespaced(client, &secret.namespace().unwrap());
        match &*secret.name_any() {
            "error" => bail!("cannot use {value} in {secret:?}"),
            "panic" => panic!("cannot use {value}"),
            "event" => events.warning("Spilled", format!("it is {value}")),
            "edit" => drop(edit.merge(json!({"data": {"other": "not base64!"}}))),
            "step" => drop(steps.run("keep", async { Ok(value) }).await?),
            "call" => drop(
                secrets
                    .patch(
                        "bystander",
                        &Default::default(),
                        &kube::api::Patch::Merge(json!({"data": {"other": "not base64!"}})),
                    )
                    .await?,
            ),
            _ => {}
        }
        Ok(())
    }

    #[on::create(sensitive = "spec.password")]
    #[on::update]
    async fn guard(widget: &Widget, diff: Diff) -> Result<()> {
        bail!("{diff:?} {:?}", widget.spec.password)
    }

    #[on::create(labels = "never")]
    async fn other(_map: &ConfigMap) {}
}

mod gate {
    use super::*;

    #[on::validate]
    async fn check(widget: &Widget) -> Result<()> {
        ensure!(widget.spec.size <= 100, Permanent::new("too large"));
        Ok(())
    }

    #[on::validate(labels = "never")]
    async fn built_in(_map: &ConfigMap) {}
}

mod replicated {
    use super::*;

    /// With the mode `gated`, it goes on until the Widget is labelled.
    #[on::create]
    async fn work(widget: &Widget, live: Live<Widget>, maps: Children<ConfigMap>) -> Value {
        static BLOCKED: std::sync::Once = std::sync::Once::new();
        if widget.spec.mode == "blocks" {
            BLOCKED.call_once(|| std::thread::sleep(Duration::from_secs(6)));
            let child =
                serde_json::from_value(json!({"metadata": {"generateName": "child-"}})).unwrap();
            tracing::info!("made a child: {}", maps.apply(child).await.is_ok());
        }
        while widget.spec.mode == "gated"
            && live.get().is_some_and(|widget| widget.labels().is_empty())
        {
            tracing::info!("working");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        json!({"by": std::process::id()})
    }

    #[on::timer(interval = "200ms")]
    async fn tick(_widget: &Widget) {
        tracing::info!("ticking");
    }

    #[on::daemon]
    async fn follow(_widget: &Widget, stop: Stop) {
        tracing::info!("following");
        stop.wait().await;
    }
}

mod stubborn {
    use super::*;

    /// Whether the outside world is mended: no edit of the object says so.
    fn is_mended() -> bool {
        std::env::var_os("MENDED").is_some_and(|file| std::path::Path::new(&file).exists())
    }

    #[on::create(backoff = "1h")]
    async fn provision(widget: &Widget) -> Result<Value> {
        match &*widget.spec.mode {
            "parks" if !is_mended() => bail!(Permanent::new("over the quota")),
            "fails" if !is_mended() => bail!("the provider is down"),
            _ => Ok(json!({"provisioned": true})),
        }
    }

    #[on::update(field = "spec.size")]
    async fn resize(widget: &Widget) -> Value {
        json!({"size": widget.spec.size})
    }

    #[on::reconcile(labels = "reconciled")]
    async fn serve(_widget: &Widget) -> Result<Value> {
        ensure!(is_mended(), Permanent::new("no route"));
        Ok(json!({"served": true}))
    }

    #[on::delete]
    async fn deprovision(_widget: &Widget) {}
}

mod declaring {
    use k8s_openapi::api::core::v1::{Node, Pod};
    use operator_runtime::extract::{Context, Extract, Needs};

    use super::*;

    struct Scaler;

    impl Extract for Scaler {
        fn declare(needs: &mut Needs) {
            needs.rbac("deployments.apps/scale", &["patch"]);
        }

        fn extract(_: &Context) -> Result<Self> {
            Ok(Self)
        }
    }

    #[rbac(Pod, get, list)]
    #[on::reconcile]
    #[rbac("pods/exec", create)]
    #[rbac(Node, get)]
    async fn declares(_widget: &Widget, _client: Client, _scaler: Scaler) -> Result<Requeue> {
        Ok(Requeue::never())
    }

    #[on::event]
    async fn keeps_quiet(_map: &ConfigMap, _client: Client) {}
}

mod workers {
    use super::*;

    #[on::reconcile]
    async fn scale(widget: &Widget, maps: Children<ConfigMap>) -> Result<Value> {
        while maps.list().len() < widget.spec.size as usize {
            maps.apply(serde_json::from_value(json!({"metadata": {"generateName": "w-"}}))?)
                .await?;
        }
        let names =
            maps.list().into_iter().take(widget.spec.size as usize).map(|worker| worker.name_any());
        let wanted =
            names.map(|name| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap());
        Ok(json!({"workers": maps.sync(wanted).await?.len()}))
    }
}

mod six_kinds {
    use k8s_openapi::api::core::v1::{Pod, Service, ServiceAccount};

    use super::*;

    #[on::reconcile(watches(Pod))]
    async fn serve(
        widget: &Widget,
        secrets: Refs<Secret>,
        maps: Children<ConfigMap>,
        _services: Children<Service>,
        _accounts: Children<ServiceAccount>,
    ) -> Result<Value> {
        maps.apply(serde_json::from_value(json!({"metadata": {"name": widget.name_any()}}))?)
            .await?;
        Ok(json!({"size": widget.spec.size, "hasSecret": secrets.get("s").await?.is_some()}))
    }
}

mod remote {
    use k8s_openapi::api::core::v1::Pod;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[on::create]
    #[rbac("pods/log", get)]
    #[rbac("pods/exec", get, create)]
    #[rbac("pods/portforward", get, create)]
    async fn look_inside(widget: &Widget, client: Client) -> Result<Value> {
        let (pods, name) =
            (Api::<Pod>::namespaced(client, &widget.namespace().unwrap()), widget.name_any());
        let (log, mut output, mut answer) =
            (pods.logs(&name, &Default::default()).await?, String::new(), [0; 4]);
        let mut process = pods.exec(&name, ["pg_isready"], &Default::default()).await?;
        process.stdout().unwrap().read_to_string(&mut output).await?;
        let mut forwarder = pods.portforward(&name, &[5432]).await?;
        let mut port = forwarder.take_stream(5432).unwrap();
        port.write_all(b"ping").await?;
        port.read_exact(&mut answer).await?;
        Ok(json!({"log": log, "output": output, "answer": String::from_utf8_lossy(&answer)}))
    }
}

mod granting {
    use k8s_openapi::api::rbac::v1::{Role, RoleBinding};

    use super::*;

    #[on::reconcile]
    async fn grant(
        widget: &Widget,
        roles: Children<Role>,
        bindings: Children<RoleBinding>,
    ) -> Result<Value> {
        let metadata = json!({"name": widget.name_any()});
        let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]);
        roles.apply(serde_json::from_value(json!({"metadata": metadata, "rules": rules}))?).await?;
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": widget.name_any()});
        bindings
            .apply(serde_json::from_value(json!({"metadata": metadata, "roleRef": role}))?)
            .await?;
        Ok(json!({"granted": true}))
    }
}

mod binding {
    use k8s_openapi::api::rbac::v1::Role;

    use super::*;

    const READER: &str = "reader";

    #[on::startup]
    #[rbac(Role, bind, escalate, names = [READER])]
    async fn declares() {}
}

mod misspelt {
    use super::*;

    #[on::update("test.example.com", "v1", "gauges", field = "spec.sise")]
    async fn resize(_gauge: &DynamicObject) {}
}

mod later_gate {
    use super::*;

    #[on::validate(labels = "never")]
    async fn added(_widget: &Widget) {}
}

mod audited {
    use super::*;

    #[on::create]
    #[on::update]
    #[on::update(field = "spec.ratio")]
    #[on::delete]
    async fn audit(widget: &Widget, attempt: Attempt, diff: Diff) {
        tracing::info!("ran {:?} for {} {diff:?}", attempt.cause(), widget.name_any());
    }
}

mod stepping {
    use super::*;

    #[on::create]
    async fn restore(_widget: &Widget, steps: Steps, edit: Edit) -> Result<()> {
        let first = async {
            tracing::info!("in the first step");
            edit.status(json!({"snapshot": "s1"})).label("from", "s1");
            Ok(())
        };
        steps.run("first", first).await?;
        let second = async {
            tracing::info!("in the second step");
            if std::env::var_os("FINISH").is_none() {
                std::future::pending::<()>().await;
            }
            Ok(())
        };
        steps.run("second", second).await
    }
}

/// The flag or command that the variable `OWN` picks.
struct Own(clap::ArgMatches);

impl clap::Args for Own {
    fn augment_args(command: clap::Command) -> clap::Command {
        let own = std::env::var("OWN").unwrap();
        let (kind, name) = own.split_once(' ').unwrap();
        let name = name.to_owned();
        let short = name.chars().next().unwrap();
        let flag = clap::Arg::new("mine").long("mine");
        match kind {
            "long" => command.arg(flag.long(name)),
            "global" => command.arg(flag.long(name).global(true)),
            "alias" => command.arg(flag.alias(name)),
            "short" => command.arg(flag.short(short)),
            "short-alias" => command.arg(flag.short_alias(short)),
            "variable" => command.arg(flag.env(name)),
            "field" => command.arg(flag.id(name)),
            "argument" => command.arg(clap::Arg::new("mine").value_parser([name])),
            "command" => command.subcommand(clap::Command::new(name)),
            "command-alias" => command.subcommand(clap::Command::new("mine").alias(name)),
            "version" => command.version(name),
            _ => panic!("OWN={own}"),
        }
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Own {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

#[derive(clap::Args)]
struct Flags {
    /// A flag of the operator's own.
    #[arg(long, default_value = "nowhere")]
    region: String,
    /// Another, which has no default.
    #[arg(long)]
    zone: Option<String>,
}

#[path = "releases.rs"]
mod releases;

#[path = "rods.rs"]
mod rods;

#[path = "schemas.rs"]
mod schemas;

fn main() -> ExitCode {
    let fixture = std::env::var("FIXTURE").unwrap_or_else(|_| "plain".into());
    let name = std::env::var("NAME").unwrap_or_else(|_| OPERATOR.into());
    let operator = fixture.split(',').fold(Operator::new(name), |operator, module| {
        operator.module(format!("fixture::{module}"))
    });
    let operator = schemas::add(operator, &std::env::var("CRD").unwrap_or_default());
    let operator = rods::add(operator, &fixture);
    let operator = match &*fixture {
        "shipped" if std::env::var_os("NEXT").is_some() => operator.crd::<shipped::next::Parcel>(),
        "shipped" => operator.crd::<shipped::Parcel>(),
        _ => operator,
    };
    // One thread, so that a blocking handler can stop everything.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if fixture == "plane" {
        let plane = ControlPlane::shared().unwrap();
        // A job in a script's background starts with SIGINT ignored.
        let mut interrupt = runtime.block_on(async { signal(SignalKind::interrupt()) }).unwrap();
        println!("up {} {}", plane.url(), plane.kubeconfig().display());
        runtime.block_on(interrupt.recv());
        assert!(std::env::var_os("PANIC").is_none());
        std::process::exit(130);
    }
    if std::env::var_os("OWN").is_some() {
        return runtime.block_on(operator.cli_with(|_, Own(matches)| {
            let value = matches.try_get_one::<String>("mine").ok().flatten();
            println!("got {}", value.map(String::as_str).or(matches.subcommand_name()).unwrap());
            std::process::exit(0)
        }));
    }
    runtime.block_on(operator.cli_with(|operator, flags: Flags| operator.state(flags)))
}
