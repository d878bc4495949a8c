//! Finds the children that need a person, for `inspect`.
//!
//! After a restore from a backup, the operator takes its children back. `sync` prunes no such child
//! until a handler has applied it, so a child that is no longer wanted stays for good. And a child
//! whose deletion is stuck keeps its successor from being made.

use std::collections::HashMap;

use operator_core::{
    client::Selection, json::raw::RawObject, object::Object, planner::Rules, stored::mark::Mark,
};

use super::symptoms::{self, Symptom};
use crate::{
    Error, clock,
    commands::admin::{CommandContext, objects::kind_and_name, progress},
};

/// Children beyond this limit are left out.
const MAX_NOTED: usize = 10_000;

/// What there is to say about children, by the UID of their parent. It reads only their metadata.
/// This only adds detail, so the command goes on without a kind that cannot be listed.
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

/// `rules` are those of the child's parent.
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
    if !mark.restored || mark.ensured || is_applied_only_on_change(mark, rules) {
        return None;
    }
    let note = format!(
        "its child {name} was restored, and no handler has applied it since, so `sync` does not \
         prune it; delete it if it is no longer wanted"
    );
    Some(Symptom { note: Some(note), is_trouble: false })
}

/// A create or update handler does not run again after a restore, though it still wants its child.
fn is_applied_only_on_change(mark: &Mark, rules: &Rules) -> bool {
    let mut makers =
        rules.handlers.iter().filter(|handler| *handler.name == *mark.handler).peekable();
    makers.peek().is_some() && makers.all(|handler| handler.kind.is_recorded())
}
