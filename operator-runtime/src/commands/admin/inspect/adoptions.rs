//! What `--adopt-children` would do, for `inspect`.

use std::collections::HashMap;

use operator_core::{children, object::Object, resource::ResourceId, stored::mark};

use crate::commands::admin::{CommandContext, objects::label};
use crate::{Error, registry::Functions};

/// An object that has a controller and no marks.
pub(super) struct Candidate {
    kind: ResourceId,
    namespace: Option<String>,
    label: String,
}

/// The candidates by their controller's UID. There are none without the flag.
pub(super) async fn preview(
    context: &CommandContext,
) -> Result<HashMap<String, Vec<Candidate>>, Error> {
    let mut found: HashMap<_, Vec<_>> = HashMap::new();
    for spec in context.registry.specs().filter(|spec| spec.is_child_kind() && spec.adopts_children)
    {
        for scope in context.scopes(vec![&spec.id], None).await? {
            let visit = |raw: &operator_core::json::raw::RawObject<'_>| {
                let child = spec
                    .may_be_child(raw)
                    .then(|| scope.parse(&raw.without_body()))
                    .filter(children::is_adoptable);
                if let Some(child) = child
                    && let Some(uid) =
                        mark::controller(&child).and_then(|owner| owner["uid"].as_str())
                {
                    let namespace = child.namespace().map(str::to_owned);
                    found.entry(uid.to_owned()).or_default().push(Candidate {
                        kind: spec.id.clone(),
                        namespace,
                        label: label(&child),
                    });
                }
            };
            context.each(&scope, visit).await?;
        }
    }
    Ok(found)
}

/// A line for each of `candidates` that `parent` would take.
pub(super) fn notes(
    functions: &Functions,
    parent: &Object,
    candidates: &[Candidate],
) -> Vec<String> {
    let is_taken = |candidate: &&Candidate| {
        let is_handled =
            functions.makers_of(&candidate.kind).any(|maker| maker.handler.filter.selects(parent));
        is_handled
            && !parent.is_deleting()
            && children::can_own(parent, candidate.namespace.as_deref())
    };
    let note = |Candidate { kind, label, .. }: &Candidate| match functions.sole_maker_of(kind) {
        Some(handler) => format!("would adopt {label}; `sync` in {handler} could then prune it"),
        None => format!(
            "would adopt {label}; no `sync` prunes it until it has been applied, since several \
             handlers make its kind"
        ),
    };
    candidates.iter().filter(is_taken).map(note).collect()
}
