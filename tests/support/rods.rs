//! Three releases of one operator: with v1, with both versions, and with v2 alone.

use operator_tests::*;

macro_rules! version {
    ($module:ident, $version:literal, $field:ident, $path:literal) => {
        mod $module {
            use super::*;

            #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[kube(group = "rods.example.com", version = $version, kind = "Rod", namespaced, status = "RodStatus")]
            pub struct RodSpec {
                pub $field: u32,
                pub color: Option<String>,
            }

            #[on::create]
            #[on::update]
            async fn cut(rod: &Rod, _diff: Diff) -> RodStatus {
                tracing::info!("ran cut for {}", rod.name_any());
                RodStatus { cut: rod.spec.$field }
            }

            #[on::field(field = $path)]
            async fn weigh(rod: &Rod) {
                tracing::info!("ran weigh for {}", rod.name_any());
            }
        }
    };
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RodStatus {
    cut: u32,
}

version!(v1, "v1", meters, "spec.meters");
version!(v2, "v2", length, "spec.length");

mod both {
    use super::*;

    #[on::convert]
    fn up(rod: v1::Rod) -> v2::Rod {
        let spec = v2::RodSpec { length: rod.spec.meters, color: rod.spec.color };
        v2::Rod { metadata: rod.metadata, spec, status: rod.status }
    }

    #[on::convert]
    fn down(rod: v2::Rod) -> v1::Rod {
        let spec = v1::RodSpec { meters: rod.spec.length, color: rod.spec.color };
        v1::Rod { metadata: rod.metadata, spec, status: rod.status }
    }

    #[on::validate]
    async fn check(rod: &v2::Rod) {
        tracing::info!("ran check for {}", rod.name_any());
    }
}

pub fn add(operator: Operator, modules: &str) -> Operator {
    match modules {
        "rods::v1" => operator.crd::<v1::Rod>(),
        "rods::v2,rods::both" => operator.crd::<v2::Rod>().crd::<v1::Rod>(),
        "rods::v2" => operator.crd::<v2::Rod>(),
        _ => operator,
    }
}
