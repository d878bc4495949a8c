//! Types that are awkward to turn into a CRD.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString};
use operator_runtime::prelude::*;

macro_rules! shapes {
    ($($item:item)*) => { $(#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)] $item)* };
}

shapes! {
    /// YAML 1.1 would read these as booleans.
    enum Plain { On, No, Y }
    enum External { Disk { size: u32 }, Bucket { name: String } }
    enum Mixed { Off, Bucket { name: String } }
    #[serde(tag = "type")]
    enum Internal { Disk { size: u32 }, Bucket { name: String } }
    #[serde(tag = "type", content = "with")]
    enum Adjacent { Disk(u32), Bucket(String) }
    #[serde(untagged)]
    enum Structs { Disk { size: u32 }, Bucket { name: String } }
    #[serde(untagged)]
    enum Scalars { Flag(bool), Name(String) }
    struct Tree { branches: Vec<Tree> }
    struct Flattened { name: String, #[serde(flatten)] rest: BTreeMap<String, String> }
    #[serde(deny_unknown_fields)]
    struct Strict { name: String }
}

macro_rules! kinds {
    ($($kind:literal $root:ident $spec:ident: $field:ty,)*) => {
        $(
            #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[kube(group = "schemas.example.com", version = "v1", kind = $kind)]
            struct $spec { value: $field, optional: Option<$field> }
        )*

        pub fn add(operator: Operator, kind: &str) -> Operator {
            match kind {
                $($kind => operator.crd::<$root>(),)*
                _ => operator,
            }
        }
    };
}

kinds! {
    "HasPlain" HasPlain PlainSpec: Plain,
    "HasExternal" HasExternal ExternalSpec: External,
    "HasMixed" HasMixed MixedSpec: Mixed,
    "HasInternal" HasInternal InternalSpec: Internal,
    "HasAdjacent" HasAdjacent AdjacentSpec: Adjacent,
    "HasStructs" HasStructs StructsSpec: Structs,
    "HasScalars" HasScalars ScalarsSpec: Scalars,
    "HasTree" HasTree TreeSpec: Tree,
    "HasFlattened" HasFlattened FlattenedSpec: Flattened,
    "HasStrict" HasStrict StrictSpec: Strict,
    "HasMap" HasMap MapSpec: BTreeMap<String, Vec<u64>>,
    "HasNumberedMap" HasNumberedMap NumberedMapSpec: BTreeMap<u16, String>,
    "HasSet" HasSet SetSpec: BTreeSet<String>,
    "HasTuple" HasTuple TupleSpec: (u32, String),
    "HasQuantity" HasQuantity QuantitySpec: Quantity,
    "HasPort" HasPort PortSpec: IntOrString,
    "HasJson" HasJson JsonSpec: serde_json::Value,
}
