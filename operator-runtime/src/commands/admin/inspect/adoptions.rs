//! Previews what `--adopt-children` would do, for `inspect --adopt-children`.
//!
//! The operator recognizes its children by a *mark*: a label and an annotation that it puts on each
//! child. An earlier operator's children have an owner reference but no mark. To *adopt* such a
//! child is to mark it. From then on a handler's `sync` may *prune* the child, which is to delete
//! it if the handler no longer asks for it. So a person should see the list first.

use std::collections::HashMap;

use operator_core::{children, json::raw::RawObject, object::Object, resource::ResourceId};

use crate::{
    Error,
    commands::admin::{CommandContext, objects::kind_and_name},
    registry::Functions,
};

/// An object that might be adopted: it has a controller in its owner references, and no mark.
pub(super) struct Candidate {
    resource: ResourceId,
    namespace: Option<String>,
    kind_and_name: String,
}

/// Lists the resources that handlers make children of, and returns the candidates by the UID of
/// their controller. Without `--adopt-children`, it lists nothing.
pub(super) async fn candidates_by_controller(
    context: &CommandContext,
) -> Result<HashMap<String, Vec<Candidate>>, Error> {
    let mut candidates: HashMap<_, Vec<_>> = HashMap::new();
    for spec in context.registry.specs() {
        if !spec.is_child_kind() || !spec.adopts_children {
            continue;
        }
        for resource in context.target_resources(vec![&spec.id], None).await? {
            let listed = context.for_each_object(&resource, |raw: &RawObject<'_>| {
                if !spec.may_be_child(raw) {
                    return;
                }
                let child = resource.parse(&raw.without_body());
                if children::is_adoptable(&child)
                    && let Some(uid) = controller_uid(&child)
                {
                    candidates.entry(uid.to_owned()).or_default().push(Candidate {
                        resource: spec.id.clone(),
                        namespace: child.namespace().map(str::to_owned),
                        kind_and_name: kind_and_name(&child),
                    });
                }
            });
            listed.await?;
        }
    }
    Ok(candidates)
}

fn controller_uid(child: &Object) -> Option<&str> {
    children::controller(child)?.get("uid")?.as_str()
}

/// A note for each of `candidates` that `parent` would adopt. `functions` are the parent's
/// handlers.
pub(super) fn notes(
    functions: &Functions,
    parent: &Object,
    candidates: &[Candidate],
) -> Vec<String> {
    let mut notes = Vec::new();
    for candidate in candidates {
        if !would_adopt(functions, parent, candidate) {
            continue;
        }
        let child = &candidate.kind_and_name;
        notes.push(match functions.pruner_of_adopted(&candidate.resource) {
            Some(handler) => {
                format!("would adopt {child}; `sync` in {handler} could then prune it")
            }
            None if candidate.resource.holds_data() => format!(
                "would adopt {child}; no `sync` prunes it until it has been applied, since it holds \
                 data"
            ),
            None => format!(
                "would adopt {child}; no `sync` prunes it until it has been applied, since several \
                 handlers make its kind"
            ),
        });
    }
    notes
}

fn would_adopt(functions: &Functions, parent: &Object, candidate: &Candidate) -> bool {
    // A *maker* is a handler that makes children of the candidate's kind.
    let mut makers = functions.makers_of(&candidate.resource);
    makers.any(|maker| maker.handler.filter.selects(parent))
        && !parent.is_deleting()
        && children::can_own(parent, candidate.namespace.as_deref())
}
