//! `inspect`: says why objects are waiting. It writes nothing, and needs no running operator.
//!
//! The command lists the objects, and asks the planner what an operator would do with each. The
//! planner is the part of the operator that decides an object's next step. It reads the object's
//! *record*: the annotation where the operator stores each handler's progress. What the record
//! cannot tell is taken from the object's conditions, its children and the operator's Events.
//!
//! An object is *at rest* if no handler has work or an error, and there is no note about the
//! object. Such an object is counted, but shown only if the user named it.

mod adoptions;
mod children;
mod events;
mod handler;
mod object;
mod symptoms;
mod text;

use operator_core::json::raw::RawObject;
use serde::Serialize;
use serde_json::json;

use self::object::InspectedObject;
use super::{CommandContext, Report, objects::is_one_object};
use crate::Error;

/// Objects beyond this limit are counted but not shown.
const MAX_SHOWN: usize = 10_000;

/// The result of the command.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Inspection {
    /// The user named one object. It is shown with all of its handlers, even those at rest.
    #[serde(skip)]
    shows_all: bool,
    /// How many objects were inspected.
    total: usize,
    /// How many objects are not at rest.
    waiting: usize,
    /// How many objects need a person's attention, or have a failing handler.
    in_trouble: usize,
    /// The handled resources that the cluster does not serve, each with the reason.
    not_inspected: Vec<String>,
    /// The objects that are shown.
    objects: Vec<InspectedObject>,
}

impl Inspection {
    fn add(&mut self, object: InspectedObject) {
        let is_waiting = !object.is_at_rest();
        self.total += 1;
        if is_waiting {
            self.waiting += 1;
        }
        if object.in_trouble {
            self.in_trouble += 1;
        }
        if (is_waiting || self.shows_all) && self.objects.len() < MAX_SHOWN {
            self.objects.push(object);
        }
    }
}

/// Inspects the objects that `target` names: `KIND`, `KIND/NAME`, or `None` for all handled
/// objects.
pub(crate) async fn run(context: &CommandContext, target: Option<&str>) -> Result<Report, Error> {
    let resources = context.target_resources(context.handled_resources(), target).await?;
    let names_one_object = is_one_object(&resources);
    let events = events::list(context, context.namespaces().await?).await;
    let mut adoption_candidates = adoptions::candidates_by_controller(context).await?;
    let mut symptoms_of_children = children::symptoms_by_parent(context).await?;

    let mut inspection = Inspection { shows_all: names_one_object, ..Inspection::default() };
    if target.is_none() {
        let unserved = context.unserved_among(context.handled_resources()).await?;
        inspection.not_inspected = unserved.iter().map(ToString::to_string).collect();
    }
    for resource in &resources {
        let Some(functions) = context.registry.find(&resource.id) else {
            continue;
        };
        let listed = context.for_each_object(resource, |raw: &RawObject<'_>| {
            // A running operator would ignore this object, since no handler's selector matches it.
            if !names_one_object && !functions.spec.is_relevant(raw, &resource.served.kind) {
                return;
            }
            let mut inspected = object::inspect(functions, resource.json(raw).into(), &events);
            if let Some(children) = adoption_candidates.remove(&*raw.meta("uid")) {
                let parent = resource.parse(raw);
                inspected.notes.extend(adoptions::notes(functions, &parent, &children));
            }
            inspected
                .add_symptoms(symptoms_of_children.remove(&*raw.meta("uid")).unwrap_or_default());
            inspection.add(inspected);
        });
        listed.await?;
    }
    if let Some(target) = target
        && names_one_object
        && inspection.total == 0
    {
        return Err(context.not_found(target));
    }
    Ok(Report {
        text: text::render(&inspection),
        json: json!(inspection),
        needs_attention: inspection.in_trouble > 0 || !inspection.not_inspected.is_empty(),
    })
}
