//! What would fail later refuses start-up, and says why.

use k8s_openapi::api::core::v1::{Pod, Secret};
use operator_tests::*;

macro_rules! refused {
    ($($test:ident: [$($says:literal),+] { $($item:item)* })*) => {$(
        mod $test {
            use super::*;
            $($item)*

            #[tokio::test]
            async fn is_refused() {
                let harness = harness!();
                assert_says!(harness.refusal(harness.operator()).await, $($says),+);
            }
        }
    )*};
}

refused! {
    a_missing_state: ["`create` (tests/handlers/refusals.rs:", "State<Cloud>", ".state(..)"] {
        struct Cloud;
        #[on::create] async fn create(_: &Widget, _: State<Cloud>) {}
    }
    a_state_from_a_later_startup: ["`early`", "State<u8>"] {
        #[on::startup] async fn early(_: State<u8>) {}
        #[on::startup] async fn late() -> u8 { 0 }
        #[on::create] async fn create(_: &Widget) {}
    }
    a_duplicate: ["same/create", "`one`", "`other`", "id ="] {
        #[on::create(id = "same")] async fn one(_: &Widget) {}
        #[on::create(id = "same")] async fn other(_: &Widget) {}
    }
    an_empty_registry: ["no handler", "use that_crate as _"] {
        #[on::startup] async fn start() {}
    }
    two_versions: ["widgets.test.example.com", "v1", "v2"] {
        #[on::create] async fn one(_: &Widget) {}
        #[on::create("test.example.com", "v2", "widgets")] async fn other(_: &DynamicObject) {}
    }
    an_unknown_plural: ["\"deployment\"", "the nearest that it serves is \"deployments\""] {
        #[on::create("apps", "v1", "deployment")] async fn create(_: &DynamicObject) {}
    }
    an_unknown_version: ["apps/v2 is not served", "the group has v1"] {
        #[on::create("apps", "v2", "deployments")] async fn create(_: &DynamicObject) {}
    }
    a_resource_without_watch: ["bindings cannot be watched"] {
        #[on::create("", "v1", "bindings")] async fn create(_: &DynamicObject) {}
    }
    steps_without_a_record: ["takes `Steps`", "on::create"] {
        #[on::reconcile] async fn level(_: &Widget, _: Steps) {}
    }
    a_diff_without_a_baseline: ["takes `Diff`", "on::update"] {
        #[on::reconcile] async fn level(_: &Widget, _: Diff) {}
    }
    an_old_of_another_type: ["`Pod`", "first parameter"] {
        #[on::update] async fn update(_: &Widget, _: Old<Pod>) {}
    }
    an_edit_without_an_object: ["takes `Edit`"] {
        #[on::startup] async fn start(_: Edit) {}
        #[on::create] async fn create(_: &Widget) {}
    }
    a_typed_scale_webhook: ["`Scale`", "name the resource"] {
        #[on::validate(subresource = "scale")] async fn check(_: &Widget) {}
    }
    a_webhook_that_kubectl_scale_would_pass: ["`limit`", r#""deployments", subresource = "scale""#] {
        #[on::validate(field = "spec.replicas")]
        async fn limit(_: &k8s_openapi::api::apps::v1::Deployment) {}
    }
    a_webhook_that_a_write_of_the_status_would_pass: ["`guard`", r#"subresource = "status""#] {
        #[on::validate(field = "status.phase")] async fn guard(_: &Pod) {}
    }
    a_cache_at_startup: ["`start`", "before those are filled"] {
        #[on::startup] async fn start(_: Cache<Secret>) {}
        #[on::create] async fn create(_: &Widget) {}
    }
}

mod settings {
    use super::*;

    #[on::create]
    async fn provision(_: &Widget) {}

    #[tokio::test]
    async fn that_are_wrong_are_named() {
        let harness = harness!();
        for (operator, says) in [
            (Operator::new("My Operator"), "\"My Operator\" cannot name an operator"),
            (
                harness.operator().module("behaviour::handlers::refusals::setings"),
                "the nearest module with one is `behaviour::handlers::refusals::settings`",
            ),
            (
                harness.operator().configure("provison", |handler| handler),
                "the nearest is \"provision\"",
            ),
            (
                harness.operator().configure("provision/create", |handler| handler.labels("a b")),
                "`a b` has no operator",
            ),
            (
                harness
                    .operator()
                    .configure("provision", |handler| handler.interval(Duration::from_secs(1))),
                "has no `interval`",
            ),
            (harness.operator().namespace("team_*"), "\"team_*\" is not a namespace"),
            (harness.operator().concurrency(0), "the concurrency is 0"),
            (harness.operator().digest_key("short"), "at least 16"),
            (harness.operator().install_crds(), ".crd::<"),
        ] {
            assert_says!(harness.refusal(operator).await, says);
        }
    }
}

mod a_mistyped_field {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "test.example.com", version = "v1", kind = "Disk")]
    struct DiskSpec {
        size: u32,
        tags: std::collections::BTreeMap<String, String>,
    }

    #[on::update(field = "spec.tags.anything")]
    #[on::update(field = "metadata.labels.anything")]
    #[on::update(field = "spec.szie")]
    async fn resize(_: &Disk) {}

    #[tokio::test]
    async fn is_refused_where_the_schema_is_known() {
        let harness = harness!();
        assert_says!(
            harness.refusal(harness.operator().crd::<Disk>()).await,
            "spec.szie",
            "the nearest is `size`"
        );
    }
}

mod a_webhook_for_the_replicas_of_an_own_crd {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "test.example.com", version = "v1", kind = "Pool", namespaced)]
    #[kube(status = "PoolStatus")]
    #[kube(scale(spec_replicas_path = ".spec.size", status_replicas_path = ".status.size"))]
    struct PoolSpec {
        size: u32,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct PoolStatus {
        size: u32,
    }

    mod alone {
        use super::*;

        #[on::validate(field = "spec.size")]
        async fn limit(_: &Pool) {}

        #[tokio::test]
        async fn is_refused() {
            let harness = harness!();
            let said = harness.refusal(harness.operator().crd::<Pool>()).await;
            assert_says!(said, "`limit`", "spec.size", r#""pools", subresource = "scale""#);
        }
    }

    mod with_a_second_webhook {
        use super::*;

        #[on::validate(field = "spec.size")]
        async fn limit(_: &Pool) {}

        #[on::validate("test.example.com", "v1", "pools", subresource = "scale")]
        async fn limit_scale(_: &DynamicObject) {}

        /// Logging in comes after the checks of the handlers, and this login always fails.
        #[on::login]
        async fn login() -> Result<Credentials> {
            bail!("the handlers are fine")
        }

        #[tokio::test]
        async fn passes_the_checks() {
            let operator = Operator::new(OPERATOR).module(module_path!()).crd::<Pool>();
            let error = operator.connect().await.err().unwrap();
            assert!(matches!(error, operator_runtime::Error::Credentials(_)), "{error}");
        }
    }
}
