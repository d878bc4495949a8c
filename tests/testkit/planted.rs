//! What the tests of `vary`, `always` and `outside` share: an operator for each planted bug, and one
//! for its repair.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

/// Whether the handlers run with their bug.
#[derive(Clone, Copy)]
pub struct Planted(pub bool);

/// Each call of `vary` or `explore` makes several runs at once, so only a few may run together.
pub static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(3);

/// Defines `Thing`, a kind of this name with these fields in its spec, and `operator(is_planted)` and
/// `yaml(spec)` for it. The tests share a control plane, so each needs a kind of its own.
macro_rules! thing {
    ($kind:literal as $name:ident { $($fields:tt)* }) => {
        #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
        #[kube(group = "planted.example.com", version = "v1", kind = $kind, namespaced, status = "Status")]
        struct Spec { $($fields)* }

        #[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
        struct Status {
            note: Option<String>,
        }

        type Thing = $name;

        fn operator(is_planted: bool) -> impl Fn() -> Operator + Send + Sync + 'static {
            move || Operator::new(OPERATOR).module(module_path!()).crd::<Thing>().state(Planted(is_planted))
        }

        fn yaml(spec: Value) -> String {
            json!({"apiVersion": "planted.example.com/v1", "kind": $kind, "metadata": {"name": "a"}, "spec": spec}).to_string()
        }
    };
}
pub(super) use thing;

pub fn map(name: &str, value: impl ToString) -> Result<ConfigMap> {
    let map = json!({"metadata": {"name": name}, "data": {"key": value.to_string()}});
    Ok(serde_json::from_value(map)?)
}

/// The report of `test` for the bug, once the repair has passed.
pub async fn report(test: impl AsyncFn(bool) -> Result<(), operator_testkit::Error>) -> String {
    let _turn = TURNS.acquire().await;
    test(false).await.unwrap();
    let report = test(true).await.unwrap_err().to_string();
    println!("{report}");
    report
}
