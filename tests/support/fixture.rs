//! Operators for tests that need a whole process. `FIXTURE` names the module to run.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_tests::*;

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
        Ok(credentials.server(variable("SERVER")?).certificate_authority(std::fs::read(variable("CA")?)?))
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

#[derive(clap::Args)]
struct Flags {
    /// A flag of the operator's own.
    #[arg(long, default_value = "nowhere")]
    region: String,
}

#[path = "schemas.rs"]
mod schemas;

fn main() -> ExitCode {
    let fixture = std::env::var("FIXTURE").unwrap_or_else(|_| "plain".into());
    let operator = fixture
        .split(',')
        .fold(Operator::new(OPERATOR), |operator, module| operator.module(format!("fixture::{module}")));
    let operator = schemas::add(operator, &std::env::var("CRD").unwrap_or_default());
    // One thread, so that a blocking handler can stop everything.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if fixture == "plane" {
        let plane = ControlPlane::shared().unwrap();
        println!("up {} {}", plane.url(), plane.kubeconfig().display());
        assert!(std::env::var_os("PANIC").is_none());
        std::thread::sleep(Duration::from_secs(600));
    }
    runtime.block_on(operator.cli_with(|operator, flags: Flags| operator.state(flags)))
}
