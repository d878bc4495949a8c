use operator_runtime::prelude::*;

mod v1 {
    use operator_runtime::prelude::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Rod", namespaced)]
    #[kube(status = "RodStatus")]
    pub struct RodSpec {
        pub meters: u32,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RodStatus {
        pub serial: String,
    }
}

mod v2 {
    use operator_runtime::prelude::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "example.com", version = "v2", kind = "Rod", namespaced)]
    #[kube(status = "RodStatus")]
    pub struct RodSpec {
        pub length: u32,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RodStatus {
        pub serial: String,
    }
}

#[on::convert]
fn up(rod: &v1::Rod) -> v2::Rod {
    v2::Rod::new(&rod.name_any(), v2::RodSpec { length: rod.spec.meters })
}

#[on::convert]
fn down(rod: &v2::Rod) -> v1::Rod {
    v1::Rod::new(&rod.name_any(), v1::RodSpec { meters: rod.spec.length })
}

fn operator() -> Operator {
    // The first is the stored version.
    Operator::new("rods.example.com").crd::<v2::Rod>().crd::<v1::Rod>()
}
