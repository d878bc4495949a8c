//! Finds the children that need a person's attention, for `inspect`. A *child* is an object that a
//! handler has made for its own object, the *parent*. Each finding is shown with the parent.
//!
//! Two cases are reported. In the first, a child's deletion is stuck, so a new child of that name
//! cannot be created. In the second, a child was restored from a backup, and no handler has applied
//! it since. `Children::sync` does not delete such a child, so the child stays for good even if no
//! handler wants it.

use std::collections::HashMap;

use operator_core::{
    client::Selection, json::raw::RawObject, object::Object, planner::Rules, stored::mark::Mark,
};

use super::symptoms::{self, Symptom};
use crate::{
    Error, clock,
    commands::admin::{CommandContext, objects::kind_and_name, progress},
};

/// The most children that get a symptom. Any further children are left out.
const MAX_NOTED: usize = 10_000;

/// Lists the metadata of the children, and returns their symptoms by the UID of their parent. The
/// symptoms only add detail, so the command goes on if a kind cannot be listed.
pub(super) async fn symptoms_by_parent(
    context: &CommandContext,
) -> Result<HashMap<String, Vec<Symptom>>, Error> {
    let operator = &context.registry.name;
    let labels = operator.parent_label().to_owned();
    let selection = Selection { labels, metadata_only: true, ..Selection::default() };
    let namespaces = context.namespaces().await?;
    let mut by_parent: HashMap<_, Vec<_>> = HashMap::new();
    let mut noted = 0;
    for spec in context.registry.specs().filter(|spec| spec.is_child_kind()) {
        let Some(resource) = context.target_resources(vec![&spec.id], None).await?.pop() else {
            continue;
        };
        let visit = |raw: &RawObject<'_>| {
            let child = resource.parse(&raw.without_body());
            if noted < MAX_NOTED
                && let Some(mark) = Mark::on(&child, operator)
                && let Some(parents) =
                    spec.parents.iter().find(|id| id.to_string() == mark.resource)
                && let Some(functions) = context.registry.find(parents)
                && let Some(symptom) = symptom_of(&child, &mark, &functions.spec.rules)
            {
                by_parent.entry(mark.uid).or_default().push(symptom);
                noted += 1;
            }
        };
        let listed = context.for_each_selected(&resource, namespaces, &selection, visit).await;
        if let Err(failure) = listed {
            progress(format!("going on without {}: {failure}", spec.id));
        }
    }
    Ok(by_parent)
}

/// The symptom of a child whose deletion is stuck, or that no handler has applied since a restore.
/// `mark` is the annotation that names the child's parent and handler. `rules` describe the
/// handlers of that parent.
fn symptom_of(child: &Object, mark: &Mark, rules: &Rules) -> Option<Symptom> {
    let name = match child.namespace() {
        Some(namespace) => format!("{} in {namespace}", kind_and_name(child)),
        None => kind_and_name(child),
    };
    if let Some(Symptom { note: Some(note), is_trouble: true }) =
        symptoms::deletion(child, clock::now())
    {
        let note = format!("its child {name}: {note}");
        return Some(Symptom { note: Some(note), is_trouble: true });
    }
    // `sync` never deletes a child that was made with `ensure`, so a restore changes nothing for
    // such a child.
    if !mark.restored || mark.ensured || is_applied_only_on_change(mark, rules) {
        return None;
    }
    let note = format!(
        "its child {name} was restored, and no handler has applied it since, so `sync` does not \
         prune it; delete it if it is no longer wanted"
    );
    Some(Symptom { note: Some(note), is_trouble: false })
}

/// Whether the child was made by a handler that runs only when the parent changes, such as a create
/// or update handler. That handler does not run again after a restore. So it is normal that the
/// child has not been applied since, and the child is still wanted.
fn is_applied_only_on_change(mark: &Mark, rules: &Rules) -> bool {
    let mut makers =
        rules.handlers.iter().filter(|handler| *handler.name == *mark.handler).peekable();
    makers.peek().is_some() && makers.all(|handler| handler.kind.is_recorded())
}
