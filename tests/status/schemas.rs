//! A generated CRD accepts just what its type decodes, and stores all of it.

use std::{collections::BTreeMap, num::NonZeroU32};

use fastrand::Rng;
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::PodTemplateSpec,
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time, util::intstr::IntOrString},
};
use operator_tests::*;

macro_rules! types {
    ($($item:item)*) => {
        $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)] $item)*
    };
}

types! {
    struct Holder<T> { value: T }
    enum Plain { On, No, Y }
    enum External { Disk { size: u32 }, Bucket(String) }
    #[schemars(transform = operator_runtime::structural_enum)]
    enum Mixed { Off, Bucket { name: String } }
    #[serde(tag = "type")]
    #[schemars(transform = operator_runtime::structural_enum)]
    enum Internal { Off, Disk { size: u32 }, Bucket { name: String, size: Option<u8> } }
    #[serde(tag = "type", content = "with")]
    #[schemars(transform = operator_runtime::structural_enum)]
    enum Adjacent { Off, Disk(u32), Bucket(String), Both { size: u16 } }
    #[serde(untagged)]
    enum Structs { Disk { size: u32 }, Bucket { name: String } }
    #[serde(untagged)]
    #[schemars(transform = operator_runtime::structural_enum)]
    enum Scalars { Flag(bool), Count(u32), Name(String) }
    struct Flattened { name: String, #[serde(flatten)] inner: Holder<u16> }
    struct FlatEnum { name: String, #[serde(flatten)] source: External }
    struct Open { name: String, #[serde(flatten)] rest: BTreeMap<String, Value> }
    struct Defaults {
        #[serde(default = "three")] replicas: u32,
        #[serde(default)] tags: Vec<String>,
        #[serde(default = "on")] mode: Option<Plain>,
    }
}

fn three() -> u32 {
    3
}

fn on() -> Option<Plain> {
    Some(Plain::On)
}

/// Each shape is a field of the spec, with a function that makes a value of it.
macro_rules! shapes {
    ($rng:ident; $($name:ident: $shape:ty = $value:expr,)*) => {
        #[derive(CustomResource, Clone, Debug, Default, PartialEq)]
        #[derive(Serialize, Deserialize, JsonSchema)]
        #[kube(group = "shapes.example.com", version = "v1", kind = "Shape", namespaced)]
        struct ShapeSpec {
            $(#[serde(skip_serializing_if = "Option::is_none")] $name: Option<Holder<$shape>>,)*
        }

        const SHAPES: &[fn(&mut Rng) -> ShapeSpec] =
            &[$(|$rng| ShapeSpec {
                $name: Some(Holder { value: $value }),
                ..Default::default()
            }),*];
    };
}

macro_rules! integer {
    ($rng:ident, $width:ident) => {{
        let any = $rng.$width(..);
        pick($rng, [$width::MIN, $width::MAX, any])
    }};
}

shapes! { rng;
    u8: u8 = integer!(rng, u8),
    u16: u16 = integer!(rng, u16),
    u32: u32 = integer!(rng, u32),
    // The server has no larger integer than an `i64`.
    u64: u64 = integer!(rng, u64) / 2,
    usize: usize = integer!(rng, usize) / 2,
    i8: i8 = integer!(rng, i8),
    i16: i16 = integer!(rng, i16),
    i32: i32 = integer!(rng, i32),
    i64: i64 = integer!(rng, i64),
    non_zero: NonZeroU32 = integer!(rng, u32).try_into().unwrap_or(NonZeroU32::MIN),
    f32: f32 = f32::from(rng.i16(..)) / 8.0,
    f64: f64 = f64::from(rng.i32(..)) / 64.0,
    bool: bool = rng.bool(),
    char: char = pick(rng, ['a', 'é', '😀']),
    text: String = text(rng),
    time: Time =
        serde_json::from_value(json!(format!("{}-03-04T05:06:07Z", rng.u32(1970..3000)))).unwrap(),
    option: Option<u32> = rng.bool().then(|| rng.u32(..)),
    list: Vec<i32> = list(rng, |rng| rng.i32(..)),
    array: [u8; 2] = [rng.u8(..), rng.u8(..)],
    options: Vec<Option<Plain>> = list(rng, |rng| rng.bool().then(|| plain(rng))),
    map: BTreeMap<String, u32> = map(rng, |rng| rng.u32(..)),
    optional_values: BTreeMap<String, Option<Plain>> =
        map(rng, |rng| rng.bool().then(|| plain(rng))),
    json: Value = any_json(rng),
    json_map: BTreeMap<String, Value> = map(rng, any_json),
    json_list: Vec<Value> = list(rng, any_json),
    plain: Plain = plain(rng),
    optional_plain: Option<Plain> = rng.bool().then(|| plain(rng)),
    external: External = external(rng),
    optional_external: Option<External> = rng.bool().then(|| external(rng)),
    mixed: Mixed = pick(rng, [Mixed::Off, Mixed::Bucket { name: "b".into() }]),
    internal: Internal = internal(rng),
    optional_internal: Option<Internal> = rng.bool().then(|| internal(rng)),
    adjacent: Adjacent = pick(rng, [
        Adjacent::Off, Adjacent::Disk(1), Adjacent::Bucket("b".into()), Adjacent::Both { size: 1 },
    ]),
    structs: Structs = pick(rng, [Structs::Disk { size: 1 }, Structs::Bucket { name: "b".into() }]),
    scalars: Scalars =
        pick(rng, [Scalars::Flag(true), Scalars::Count(1), Scalars::Name("n".into())]),
    flattened: Flattened = Flattened { name: text(rng), inner: Holder { value: rng.u16(..) } },
    flat_enum: FlatEnum = FlatEnum { name: text(rng), source: external(rng) },
    open: Open = Open { name: text(rng), rest: map(rng, any_json) },
    defaults: Defaults = Defaults {
        replicas: rng.u32(..),
        tags: list(rng, text),
        mode: rng.bool().then(|| plain(rng)),
    },
    int_or_string: IntOrString =
        pick(rng, [IntOrString::Int(i32::MAX), IntOrString::String("25%".into())]),
    quantity: Quantity = Quantity(pick(rng, ["1Gi", "0.5", "100m", "5000000000"]).into()),
    template: PodTemplateSpec = template(rng),
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}

fn text(rng: &mut Rng) -> String {
    pick(rng, ["", "no", "1", "null", "a\nb", "é😀"]).into()
}

fn list<T>(rng: &mut Rng, item: fn(&mut Rng) -> T) -> Vec<T> {
    (0..rng.usize(..4)).map(|_| item(rng)).collect()
}

fn map<T>(rng: &mut Rng, value: fn(&mut Rng) -> T) -> BTreeMap<String, T> {
    list(rng, value).into_iter().enumerate().map(|(n, value)| (format!("k{n}"), value)).collect()
}

fn any_json(rng: &mut Rng) -> Value {
    pick(
        rng,
        [
            json!(null),
            json!(1),
            json!("x"),
            json!([{"a": 1}, null]),
            json!({"a": {"b": [true], "c": null}}),
        ],
    )
}

fn plain(rng: &mut Rng) -> Plain {
    pick(rng, [Plain::On, Plain::No, Plain::Y])
}

fn external(rng: &mut Rng) -> External {
    pick(rng, [External::Disk { size: u32::MAX }, External::Bucket("b".into())])
}

fn internal(rng: &mut Rng) -> Internal {
    let size = rng.bool().then_some(1);
    pick(
        rng,
        [Internal::Off, Internal::Disk { size: 1000 }, Internal::Bucket { name: "b".into(), size }],
    )
}

fn template(rng: &mut Rng) -> PodTemplateSpec {
    let container = json!({
        "name": "c",
        "ports": [{"containerPort": rng.u16(1..)}],
        "resources": {"limits": {"memory": "1Gi"}},
        "readinessProbe": {"httpGet": {"port": pick(rng, [json!(80), json!("web")])}},
    });
    let metadata = json!({"labels": {"app": "a"}, "creationTimestamp": "2020-01-01T00:00:00Z"});
    let spec = json!({
        "containers": [container],
        "volumes": [{"name": "v", "emptyDir": {}}],
        "priority": 1,
    });
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

/// Replaces one node of `value`, or adds or removes one of its members.
fn mutate(value: &mut Value, rng: &mut Rng) {
    let below: Vec<_> = match value {
        Value::Object(members) => members.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(inner) = rng.choice(below).filter(|_| rng.u8(..5) > 0) {
        return mutate(inner, rng);
    }
    let pool = json!([
        null, true, 0, -1, -129, 256, 65_536, 2_147_483_648_u64, -2_147_483_649_i64,
        5_000_000_000_u64, u64::MAX, 1.5, 1e300,
        "", "x", "xy", "Off", "Disk", "Bucket", [], [null], [1, 2, 3], {}, {"size": 1}, {"name": 1},
    ]);
    let other = rng.choice(pool.as_array().unwrap()).unwrap().clone();
    match (value, rng.u8(..3)) {
        (Value::Object(members), 0) => members.retain(|_, _| rng.bool()),
        (Value::Object(members), 1) => {
            _ = members.insert(pick(rng, ["size", "name", "with", "Disk", "Bucket"]).into(), other)
        }
        (value, _) => *value = other,
    }
}

fn shape(name: &str, spec: impl Serialize) -> Value {
    json!({
        "apiVersion": "shapes.example.com/v1",
        "kind": "Shape",
        "metadata": {"name": name},
        "spec": spec,
    })
}

#[on::event(labels = "never")]
async fn idle(_widget: &Widget) {}

#[tokio::test]
async fn each_value_comes_back_and_all_that_the_server_accepts_decodes() {
    let harness = harness!();
    harness.run(harness.operator().crd::<Shape>().install_crds()).await.stop().await.unwrap();
    let shapes = &harness.at("/apis/shapes.example.com/v1/namespaces/NS/shapes");
    let dry_run = &harness.at("/apis/shapes.example.com/v1/namespaces/NS/shapes?dryRun=All");
    let decoded = |object: &Value| serde_json::from_value::<ShapeSpec>(object["spec"].clone());
    let seed = std::env::var("SEED").map_or(14, |seed| seed.parse().unwrap());
    let check = async |(index, make): (usize, &fn(&mut Rng) -> ShapeSpec)| {
        let (rng, mut faults, mut refused) =
            (&mut Rng::with_seed(seed * 100 + index as u64), Vec::new(), 0);
        for round in 0..8 {
            let (value, name) = (make(rng), format!("s{index}-{round}"));
            let sent = shape(&name, &value);
            let written =
                if round % 2 == 0 { shapes.create(sent).await } else { shapes.apply(sent).await };
            let stored = shapes.get(&name).await.unwrap().unwrap_or_default();
            if decoded(&stored).ok().as_ref() != Some(&value) {
                faults.push(format!(
                    "{} came back as {}: {:?}",
                    json!(value),
                    stored["spec"],
                    written.err()
                ));
            }
            for _ in 0..8 {
                let mut mutated = json!(value);
                mutated
                    .as_object_mut()
                    .unwrap()
                    .values_mut()
                    .for_each(|holder| mutate(holder, rng));
                match dry_run
                    .create(shape("mutated", &mutated))
                    .await
                    .map(|stored| decoded(&stored))
                {
                    Ok(Ok(_)) => {}
                    Ok(Err(error)) => faults.push(format!("{mutated} was accepted: {error}")),
                    Err(_) => refused += 1,
                }
            }
        }
        assert!(refused > 0, "nothing was refused for {}", json!(make(rng)));
        faults
    };
    let faults: Vec<_> =
        stream::iter(SHAPES.iter().enumerate()).map(check).buffered(2).concat().await;
    assert!(faults.is_empty(), "seed {seed}:\n{}", faults.join("\n"));
}

mod tightened {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "test.example.com", version = "v1", kind = "Tank", namespaced)]
    struct TankSpec {
        size: u32,
        mode: Option<Plain>,
        #[serde(default)]
        settings: BTreeMap<String, Value>,
    }

    /// The old object does not decode, so only this option lets its deletion go on.
    #[on::delete(errors = "ignore")]
    async fn drain(_tank: &Tank) {}

    fn tank(name: &str, spec: Value) -> Value {
        json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Tank",
            "metadata": {"name": name},
            "spec": spec,
        })
    }

    #[tokio::test]
    async fn an_object_from_before_can_still_be_edited_and_deleted() {
        let harness = harness!();
        harness.install(crd("Tank", json!({}), json!({}))).await;
        let tanks = harness.at("/apis/test.example.com/v1/namespaces/NS/tanks");
        let mut huge = tank("old", json!({"size": 5_000_000_000_u64, "mode": "Gone"}));
        huge["metadata"]["finalizers"] = json!([FINALIZER]);
        tanks.create(huge).await.unwrap();
        let _running = harness.run(harness.operator().crd::<Tank>().install_crds()).await;
        let dry_run = harness.at("/apis/test.example.com/v1/namespaces/NS/tanks?dryRun=All");
        let refusal =
            async || dry_run.create(tank("new", json!({"size": 5_000_000_000_u64}))).await.err();
        assert_says!(until("the new schema", refusal).await.unwrap(), "spec.size");

        let settings = json!({"pool": {"size": 1}});
        let created = tanks
            .create(tank("new", json!({"size": 1, "mode": null, "settings": settings})))
            .await
            .unwrap();
        assert_eq!(created["spec"], json!({"size": 1, "mode": null, "settings": settings}));
        tanks.patch("old", json!({"spec": {"settings": settings}})).await.unwrap();
        tanks.delete("old").await.unwrap();
        tanks.until_gone("old").await.unwrap();
    }
}
