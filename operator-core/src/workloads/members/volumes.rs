//! Grows the members' volumes.
//!
//! A claim template sizes only new claims, and is immutable. So each claim's request is patched. Once
//! the API server has accepted every patch, the set is replaced while its pods keep running; the
//! volumes may still be growing then. Until then the set keeps its old sizes, so a size that was
//! refused can be taken back.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;

use super::{Observed, health::condition, spec_of};
use crate::{
    json::patch::items,
    object::{Object, quantity::thousandths},
    time::Time,
};

/// The kubelet grows a mounted file system at its next sync, which may be a minute and a half away.
/// One that has not grown after this long takes a restart.
const ONLINE_RESIZE_TIME: Duration = Duration::from_secs(120);
const REQUEST: &str = "/spec/resources/requests/storage";

/// What there is to do about a set's volumes.
#[derive(Debug, Default, PartialEq)]
pub struct Resizing {
    /// The claims to patch.
    pub growths: Vec<Growth>,
    /// The claim templates that are to get the desired size, once all their claims request it.
    pub templates: Vec<String>,
    /// Why a claim template keeps its size.
    pub refusal: Option<String>,
    /// What a claim waits for that does not have its size yet.
    pub wait: Option<String>,
}

/// A claim whose request is to change.
#[derive(Debug, PartialEq)]
pub struct Growth {
    /// The name of the claim's template.
    pub template: String,
    /// The claim's name.
    pub claim: String,
    /// The quantity to ask for.
    pub size: String,
}

/// A quantity as it is written, and as a number.
struct Size<'a>(&'a str, f64);

impl<'a> Size<'a> {
    fn of(quantity: Option<&'a Value>) -> Option<Self> {
        let text = quantity?.as_str()?;
        Some(Self(text, thousandths(text)?))
    }

    fn requested_by(claim: &'a Value) -> Option<Self> {
        Self::of(claim.pointer(REQUEST))
    }
}

fn templates(spec: &Value) -> &[Value] {
    items(&spec["volumeClaimTemplates"])
}

fn name_of(template: &Value) -> &str {
    template["metadata"]["name"].as_str().unwrap_or_default()
}

fn template_named<'a>(spec: &'a Value, name: &str) -> Option<&'a Value> {
    templates(spec).iter().find(|template| name_of(template) == name)
}

fn claim_name(template: &Value, pod: &Object) -> String {
    format!("{}-{}", name_of(template), pod.name())
}

/// The names of the claims that `pod` has from the claim templates of `set`.
pub fn claim_names(set: &Object, pod: &Object) -> Vec<String> {
    templates(spec_of(set)).iter().map(|template| claim_name(template, pod)).collect()
}

/// The names of the claim templates from which `pod` has volumes.
pub(super) fn templates_behind(pod: &Object) -> BTreeSet<&str> {
    let volumes = items(&spec_of(pod)["volumes"]).iter();
    let templated = volumes.filter_map(|volume| {
        let name = volume["name"].as_str()?;
        let claim = &volume["persistentVolumeClaim"]["claimName"];
        (*claim == format!("{name}-{}", pod.name())).then_some(name)
    });
    templated.collect()
}

/// Gives each claim template in `spec` the size that it has in `live`, where the two differ. A size
/// that is no quantity stays, for the server to refuse.
pub(super) fn keep_sizes(spec: &mut Value, live: &Value) {
    let Some(Value::Array(desired)) = spec.get_mut("volumeClaimTemplates") else { return };
    for template in desired {
        if let Some(old) = template_named(live, name_of(template)).and_then(Size::requested_by)
            && Size::requested_by(template).is_some_and(|new| new.1 != old.1)
            && let Some(size) = template.pointer_mut(REQUEST)
        {
            *size = old.0.into();
        }
    }
}

/// Gives the claim templates of `set` that have these names their sizes in `desired`.
pub fn take_sizes(set: &mut Value, desired: &Value, names: &[String]) {
    let Some(Value::Array(applied)) = set["spec"].get_mut("volumeClaimTemplates") else { return };
    for template in applied {
        if names.iter().any(|name| name == name_of(template))
            && let Some(wanted) = template_named(&desired["spec"], name_of(template))
        {
            template.clone_from(wanted);
        }
    }
}

/// Compares the claims and the live set's templates with the sizes in the set `desired`.
pub fn plan(desired: &Value, observed: &Observed) -> Resizing {
    let mut resizing = Resizing::default();
    for (index, template) in templates(&desired["spec"]).iter().enumerate() {
        let name = name_of(template);
        let live = template_named(spec_of(&observed.set), name).and_then(Size::requested_by);
        let (Some(wanted), Some(live)) = (Size::requested_by(template), live) else { continue };
        // A set that is scaled to zero has its claims still, and no pod to find them by.
        let mut is_shrinking = wanted.1 < live.1 && observed.pods.is_empty();
        for pod in &observed.pods {
            let claim_name = claim_name(template, pod);
            let Some(claim) = observed.claim(&claim_name) else { continue };
            // The server lets only a bound claim grow. Its pod is not ready before that.
            let Some(capacity) = Size::of(claim.value().pointer("/status/capacity/storage")) else {
                continue;
            };
            let Some(requested) = Size::requested_by(claim.value()) else { continue };
            // A provisioner may give more than was asked for, and somebody may grow a claim by hand.
            // So only a smaller template is an attempt to shrink.
            let has_grown = file_system_wait(claim).is_some();
            let size = if has_grown { requested.1 } else { capacity.1.min(requested.1) };
            is_shrinking |= wanted.1 < live.1 && wanted.1 < size;
            // After a growth has failed, the server takes a smaller request that is still a growth.
            let corrects_failed_growth =
                wanted.1 < live.1 && size < wanted.1 && wanted.1 < requested.1;
            if requested.1 < wanted.1 || corrects_failed_growth {
                let size = wanted.0.to_owned();
                resizing.growths.push(Growth { template: name.into(), claim: claim_name, size });
            }
            let goal = if has_grown { &requested } else { &wanted };
            if capacity.1 < goal.1 && resizing.wait.is_none() {
                resizing.wait = Some(describe_wait(claim, &capacity, goal));
            }
        }
        if is_shrinking {
            resizing.refusal = Some(format!(
                "spec.volumeClaimTemplates[{index}].spec.resources.requests.storage cannot go from \
                 {} to {}, since a volume cannot shrink; change it back",
                live.0, wanted.0
            ));
        } else if wanted.1 != live.1 {
            resizing.templates.push(name.into());
        }
    }
    resizing
}

fn describe_wait(claim: &Object, capacity: &Size<'_>, wanted: &Size<'_>) -> String {
    let mut text = format!("the claim {} has {} of {}", claim.name(), capacity.0, wanted.0);
    for condition in items(&claim.value()["status"]["conditions"]) {
        if condition["status"] == "True"
            && let Some(kind) = condition["type"].as_str()
        {
            match condition["message"].as_str() {
                Some(message) if kind.ends_with("Error") => {
                    text += &format!(" ({kind}: {message})")
                }
                _ => text += &format!(" ({kind})"),
            }
        }
    }
    text
}

/// Whether a file system of `pod` has waited too long to grow while mounted. A pod that has started
/// since the wait began has had its restart, and another would not help.
pub(super) fn needs_restart(observed: &Observed, pod: &Object, now: Time) -> bool {
    let status = pod.part("status").unwrap_or(&Value::Null);
    let Some(started) = Time::parse(&status["startTime"]) else { return false };
    let names = claim_names(&observed.set, pod);
    let mut waits = names.iter().filter_map(|name| file_system_wait(observed.claim(name)?));
    waits.any(|since| started <= since && now.since(since) >= ONLINE_RESIZE_TIME)
}

/// Since when the claim's volume has had its new size, while its file system has not.
fn file_system_wait(claim: &Object) -> Option<Time> {
    let pending = condition(&claim.value()["status"], "FileSystemResizePending");
    Time::parse(&pending["lastTransitionTime"]).filter(|_| pending["status"] == "True")
}

impl Observed {
    /// The claim of this name.
    pub fn claim(&self, name: &str) -> Option<&Object> {
        self.claims.iter().find(|claim| claim.name() == name)
    }
}
