//! The built-in delete handler for children that the garbage collector cannot find.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, stream};
use operator_core::{
    children::{can_own, is_orphaned},
    object::Object,
};

use super::{
    AT_ONCE,
    client::{ChildClient, name_of},
    remove::BACKGROUND,
    report::first_of,
};
use crate::{
    Waiting,
    handler::{
        Context,
        callable::{Read, Returned},
    },
};

const FOREGROUND_POLL: Duration = Duration::from_millis(500);

pub(crate) async fn sweep(context: Context) -> Result<Read> {
    let (scope, parents) = context.scope()?;
    let clients = parents
        .child_kinds
        .iter()
        .map(|kind| ChildClient::new(&context, *kind))
        .collect::<Result<Vec<_>>>()?;
    let (is_foreground, operator) = (context.0.run.is_foreground(), &parents.rules.operator);
    // If the operator was down during the deletion, this is the only remaining sign of
    // `--cascade=orphan`.
    if !is_foreground
        && clients
            .iter()
            .flat_map(ChildClient::list)
            .any(|child| is_orphaned(&child, &scope.object, operator))
    {
        return Ok(Returned::default().into());
    }
    let propagation = if is_foreground { "Foreground" } else { BACKGROUND };
    let mut errors = Vec::new();
    for client in &clients {
        let unowned: Vec<_> =
            client.list().into_iter().filter(|child| client.is_swept(child)).collect();
        let deletions = stream::iter(unowned).map(|child| async move {
            client.delete(&child, propagation).await.err().map(|error| (name_of(&child), error))
        });
        errors.extend(deletions.buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten());
    }
    first_of(errors)?;
    if let Some(child) = clients.iter().filter(|_| is_foreground).find_map(ChildClient::still_swept)
    {
        bail!(Waiting::new(format!("{child} is still being deleted")).after(FOREGROUND_POLL));
    }
    Ok(Returned::default().into())
}

impl ChildClient {
    fn is_swept(&self, child: &Object) -> bool {
        !can_own(&self.scope.object, child.namespace())
            && self.mark_on(child).is_none_or(|mark| !mark.keep)
    }

    /// Names a child that the sweep has deleted, and that the watch has not seen go.
    fn still_swept(&self) -> Option<String> {
        let entries = self.kind().store.children_of(self.scope.object.uid());
        let mut stored =
            entries.iter().filter_map(|entry| Some(Object::shared(&entry.present()?.json.text())));
        let child =
            stored.find(|child| self.is_swept(child) && self.parent(|parent| parent.has(child)))?;
        Some(self.describe(&name_of(&child)))
    }
}
