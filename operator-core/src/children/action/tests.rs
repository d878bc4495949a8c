use serde_json::{Value, json};

use super::*;
use crate::{
    failure::{Reply, Request, classify},
    json::patch,
    name::OperatorName,
    object::Object,
    stored::{child_record::ChildRecord, mark::BodyDigest},
};

const ALL_REPAIRS: [Repair; 3] = [Repair::MergePatch, Repair::AsStored, Repair::AsAdmitted];

/// A Job that was applied with `image: old`, and what has happened since.
#[derive(Clone)]
struct Case {
    resource: (&'static str, &'static str),
    /// Merged into the desired object.
    desired: Value,
    /// Merged into the live object. Null stands for no live object.
    live: Value,
    /// Merged into the live object's mark.
    mark: Value,
    policy: Policy,
    has_managed_fields: bool,
    /// The field and the message of a refusal, and the repairs that did not help.
    refusal: Option<(&'static str, &'static str, &'static [Repair])>,
}

impl Case {
    fn unchanged() -> Self {
        Self {
            resource: ("batch", "jobs"),
            desired: json!({}),
            live: json!({}),
            mark: json!({}),
            policy: Policy::default(),
            has_managed_fields: true,
            refusal: None,
        }
    }

    fn live(change: Value) -> Self {
        Self { live: change, ..Self::unchanged() }
    }

    fn decide(&self) -> Action {
        let operator = OperatorName::new("op.io").unwrap();
        let object: Object =
            json!({"metadata": {"name": "p", "namespace": "home", "uid": "u"}}).into();
        let record = ChildRecord::default();
        let parent = Parent {
            object: &object,
            resource: "as.b.c",
            key: "home/p",
            record: &record,
            operator: &operator,
        };
        let resource = ResourceId::new(self.resource.0, "v1", self.resource.1);
        let key = DigestKey::default();
        let mark_for = |desired: &Desired<'_>| {
            let digester = key.salted("u");
            let body =
                BodyDigest { digest: desired.body_digest(digester), salt: digester.of(None) };
            let mark = parent.mark("h", "home/c".into());
            Mark { applied: desired.digest(digester), body: Some(body), ..mark }
        };

        let first =
            json!({"metadata": {"name": "c", "namespace": "home"}, "spec": {"image": "old"}});
        let first_json = first.to_string();
        let mut mark = json!(mark_for(&Desired::parse(first_json.as_bytes(), &resource).unwrap()));
        patch::merge(&mut mark, &self.mark);
        let mut live = first.clone();
        parent.add_marking(&mut live, &serde_json::from_value(mark).unwrap(), true);
        live["metadata"]["managedFields"] = ours(json!({"f:spec": {"f:image": {}}}));
        patch::merge(&mut live, &self.live);
        let managed_fields = live["metadata"]["managedFields"].to_string();
        let live = LiveChild::fresh(live.into(), Some(&managed_fields), &operator);

        let mut desired = first;
        patch::merge(&mut desired, &self.desired);
        let desired_json = desired.to_string();
        let desired = Desired::parse(desired_json.as_bytes(), &resource).unwrap();
        let refusal = self.refusal.map(|(field, message, tried)| Refusal {
            failure: failure(field, message),
            tried: tried.to_vec(),
        });
        decide(&Situation {
            desired: &desired,
            mark: &mark_for(&desired),
            policy: self.policy,
            parent,
            key: &key,
            resource: &resource,
            is_custom_resource: resource.group.contains('.'),
            has_managed_fields: self.has_managed_fields,
            live: if self.live.is_null() { None } else { Some(&live) },
            refusal: refusal.as_ref(),
        })
    }
}

fn ours(fields: Value) -> Value {
    json!([{"manager": "op.io", "operation": "Apply", "fieldsV1": fields}])
}

/// A refusal by validation, or with no field, a webhook's denial.
fn failure(field: &str, message: &str) -> Failure {
    let mut status = json!({"status": "Failure", "code": 422, "message": message});
    if field.is_empty() {
        status["message"] = format!("admission webhook \"a\" denied the request: {message}").into();
    } else {
        status["details"] = json!({"causes": [{"field": field, "message": message}]});
    }
    classify(&Request::new(), &Reply::new(422, status.to_string().as_bytes())).unwrap()
}

/// Each case with the start of its action's `Debug` text.
fn check(cases: Vec<(&str, Case, &str)>) {
    for (scenario, case, expected) in cases {
        let action = format!("{:?}", case.decide());
        assert!(action.starts_with(expected), "{scenario}: {action}");
    }
}

fn in_metadata(change: Value) -> Case {
    Case::live(json!({"metadata": change}))
}

#[test]
fn before_any_refusal() {
    let unowned = in_metadata(json!({"ownerReferences": null, "annotations": null}));
    let adopts = Policy { adopts: true, replaces: false };
    let foreign = in_metadata(json!({"ownerReferences": [{"uid": "x", "controller": true}]}));
    let without_owner = in_metadata(json!({"ownerReferences": null}));
    let unmanaged = in_metadata(json!({"managedFields": null}));
    let aggregated = Case { has_managed_fields: false, ..unmanaged.clone() };
    let edited = json!({"metadata": {"managedFields": null}, "spec": {"image": "edited"}});
    let new_image = json!({"spec": {"image": "new"}});
    let mut entries = ours(json!({"f:spec": {"f:image": {}}}));
    entries.as_array_mut().unwrap().push(json!({
        "manager": "kubectl", "operation": "Update", "apiVersion": "apps/v1",
        "fieldsV1": {"f:spec": {"f:template": {}}},
    }));
    let lost_image = json!({"managedFields": ours(json!({"f:metadata": {}}))});
    check(vec![
        ("there is none", Case::live(Value::Null), "Create"),
        ("it is being deleted", in_metadata(json!({"deletionTimestamp": "now"})), "Wait"),
        ("another controls it", Case { policy: adopts, ..foreign }, "Refuse(Foreign"),
        ("it is nobody's", unowned.clone(), "Refuse(Unowned"),
        ("it is adopted", Case { policy: adopts, ..unowned }, "Take(Adopt"),
        ("a restore", Case { mark: json!({"uid": "old"}), ..without_owner.clone() }, "Take(Back"),
        ("a new image", Case { desired: new_image, ..Case::unchanged() }, "Apply(Changed"),
        ("it has lost its mark", in_metadata(json!({"annotations": null})), "Apply(Changed"),
        ("it has lost its label", in_metadata(json!({"labels": null})), "Apply(Drift"),
        ("it has lost its owner", without_owner, "Apply(Drift"),
        ("another writer has its image", in_metadata(lost_image), "Apply(Drift"),
        ("a rollback", in_metadata(json!({"managedFields": entries})), "Apply(Drift"),
        ("its managedFields were cleared", unmanaged, "Apply(Unmanaged"),
        ("its API keeps none", aggregated.clone(), "Nothing"),
        ("and it was edited", Case { live: edited, ..aggregated }, "Apply(Drift"),
        ("nothing has happened", Case::unchanged(), "Nothing"),
        ("admission has changed it", Case::live(json!({"spec": {"image": "mirror"}})), "Nothing"),
        ("format 1", Case { mark: json!({"body": null}), ..Case::unchanged() }, "Nothing"),
    ]);
}

#[test]
fn after_a_refusal() {
    let immutable = |tried| Some(("spec", "field is immutable", tried));
    let forbidden = |tried| Some(("spec", "may not add containers", tried));
    let changed = Case {
        desired: json!({"spec": {"image": "new"}}),
        policy: Policy { adopts: false, replaces: true },
        refusal: immutable(&ALL_REPAIRS[..]),
        ..Case::unchanged()
    };
    let changed = || changed.clone();
    let relabelled = || Case { desired: json!({"metadata": {"labels": {"a": "b"}}}), ..changed() };
    let custom = || Case { resource: ("example.com", "things"), ..changed() };
    let denial = Some(("", "it is immutable", &[][..]));
    let format_1 = json!({"body": null});
    let other_salt = json!({"body": {"salt": "AAECAwQFBgcICQoL"}});
    let claim = ("", "persistentvolumeclaims");
    let not_replaced = "Refuse(NotReplaced";
    check(vec![
        ("a denial", Case { refusal: denial, ..changed() }, "Refuse(ByServer"),
        ("an edited list", Case { refusal: forbidden(&[][..]), ..changed() }, "Repair(MergePatch"),
        ("a new label", Case { refusal: immutable(&[]), ..relabelled() }, "Repair(AsStored"),
        ("a new body", Case { refusal: immutable(&[]), ..changed() }, "Repair(AsAdmitted"),
        ("no `recreating`", Case { policy: Policy::default(), ..changed() }, "Refuse(ByServer"),
        ("a CRD's rule", Case { refusal: forbidden(&ALL_REPAIRS), ..custom() }, "Refuse(ByServer"),
        ("only the metadata is new", relabelled(), not_replaced),
        ("the same in format 1", Case { mark: format_1.clone(), ..relabelled() }, not_replaced),
        ("another UID or key", Case { mark: other_salt, ..changed() }, not_replaced),
        (
            "its mark is lost",
            Case { live: json!({"metadata": {"annotations": null}}), ..changed() },
            not_replaced,
        ),
        ("it holds data", Case { resource: claim, ..changed() }, not_replaced),
        ("an immutable field", changed(), "Replace(Background"),
        ("the same in format 1", Case { mark: format_1, ..changed() }, "Replace"),
        ("in other words", Case { refusal: forbidden(&ALL_REPAIRS), ..changed() }, "Replace"),
        ("of a custom resource", custom(), "Replace"),
    ]);
}
