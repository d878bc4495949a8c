//! Deleting all of a parent's children: `delete_all`, and the *sweep*.
//!
//! The sweep is a built-in delete handler, which runs after the user's. It deletes the children
//! that have no owner reference, and that the garbage collector therefore cannot find. Both ask the
//! server which children there are, since the store lacks one whose creation has not been seen yet.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{Cascade, LiveChild, Propagation, removal, witness},
    failure::{Cause, Failure},
    object::Object,
};

use super::{
    DELETION_POLL,
    client::{ChildClient, name_of},
    remove::Purpose,
    report::first_of,
};
use crate::{
    Waiting,
    config::Namespaces,
    handler::{
        Context,
        callable::{Read, Returned},
    },
};

const FOREGROUND_POLL: Duration = Duration::from_millis(500);

/// For more namespaces than this, one list of the whole cluster is cheaper, where that is allowed.
const FEW_NAMESPACES: usize = 4;

/// How many namespaces a warning names.
const NAMES_SHOWN: usize = 5;

pub(crate) async fn sweep(context: Context) -> Result<Read> {
    let clients = ChildClient::for_each_kind(&context)?;
    let is_foreground = context.call.run.is_foreground();
    if !is_foreground && was_orphaned(&clients).await? {
        return Ok(Returned::default().into());
    }
    if let Some(client) = clients.first() {
        client.warn_of_unwatched_namespaces();
    }
    let propagation = if is_foreground { Propagation::Foreground } else { Propagation::Background };
    let mut failures = Vec::new();
    for client in &clients {
        let children = client.all_children().await?;
        failures.extend(client.remove_each(children, &Purpose::Sweep(propagation)).await);
    }
    first_of(failures)?;
    if is_foreground {
        for client in &clients {
            let left = client.all_children().await?;
            let is_swept = |child: &&LiveChild| client.parent(|p| removal::is_swept(&p, child));
            client.wait_for(left.iter().find(is_swept), FOREGROUND_POLL)?;
        }
    }
    Ok(Returned::default().into())
}

/// Whether a parent that is being deleted was deleted with `--cascade=orphan`. The finalizer that
/// says so may have come and gone while the operator was down.
async fn was_orphaned(clients: &[ChildClient]) -> Result<bool> {
    let Some(client) = clients.first() else { return Ok(false) };
    let parent = &client.scope.object;
    if let Some(cascade) = Cascade::of(|wanted| parent.finalizers().any(|name| name == wanted)) {
        return Ok(cascade == Cascade::Orphan);
    }
    let has_witness = client.parent_state.lock().record.notes().witness;
    if has_witness {
        let read = client.cluster.api.get_optional(&client.witness_path()).await;
        // In a foreground deletion, the garbage collector has deleted the witness.
        let found = read.context("cannot tell whether the children are to be orphaned")?;
        if found.is_some_and(|found| witness::shows_orphaning(&Object::from(found), parent)) {
            return Ok(true);
        }
    }
    Ok(clients.iter().any(|client| {
        client.list().iter().any(|child| client.parent(|parent| parent.has_orphaned(child)))
    }))
}

impl ChildClient {
    pub(super) async fn delete_all(&self) -> Result<()> {
        if self.scope.object.is_deleting()
            && was_orphaned(&Self::for_each_kind(&self.context)?).await?
        {
            return Ok(());
        }
        if self.scope.object.is_deleting() {
            self.parent_state.lock().tear_down(self.kind().index);
        }
        let mut left = self.all_children().await?;
        left.retain(|child| !removal::is_kept(child));
        if left.iter().any(|child| !child.object.is_deleting()) {
            first_of(self.remove_each(left, &Purpose::DeleteAll).await)?;
            left = self.all_children().await?;
            left.retain(|child| !removal::is_kept(child));
        }
        self.wait_for(left.first(), DELETION_POLL)?;
        self.forget_empty_namespaces().await;
        Ok(())
    }

    fn wait_for(&self, child: Option<&LiveChild>, poll: Duration) -> Result<()> {
        let Some(child) = child else { return Ok(()) };
        let name = self.describe(&name_of(&child.object));
        bail!(Waiting::new(format!("{name} is still being deleted")).after(poll))
    }

    /// This parent's children on the server, those that are being deleted too, and those in the
    /// store that have lost the label by which the server is asked.
    async fn all_children(&self) -> Result<Vec<LiveChild>> {
        let record = self.parent_state.lock().record.clone();
        let mut namespaces = record.namespaces.as_deref().cloned().unwrap_or_default();
        namespaces.insert(self.scope.object.namespace().unwrap_or_default().into());
        let listed = if record.names_any_namespace() {
            self.list_on_server_everywhere().await
        } else {
            self.list_on_server_in(&namespaces).await
        };
        let mut children = listed.with_context(|| format!("cannot list {}", self.kind().id))?;
        let label = self.cluster.name.parent_label();
        let is_labelled =
            |child: &LiveChild| child.object.label(label) == Some(self.scope.object.uid());
        children.extend(self.list().into_iter().filter(|child| !is_labelled(child)));
        Ok(children)
    }

    /// The children in at least these namespaces, as far as they are in the operator's scope. `""`
    /// stands for cluster scope.
    pub(super) async fn list_on_server_in(
        &self,
        namespaces: &BTreeSet<String>,
    ) -> Result<Vec<LiveChild>, Failure> {
        let Some(served) = self.kind().served() else { return Ok(Vec::new()) };
        if !served.namespaced {
            let places = if namespaces.contains("") { vec![None] } else { Vec::new() };
            return self.list_on_server_at(places).await;
        }
        if namespaces.len() > FEW_NAMESPACES && *self.cluster.namespaces() == Namespaces::All {
            return self.list_on_server_everywhere().await;
        }
        let mut places = Vec::new();
        for namespace in namespaces {
            if !namespace.is_empty() && self.cluster.is_in_scope(Some(namespace)) {
                places.push(Some(namespace.as_str()));
            }
        }
        self.list_on_server_at(places).await
    }

    async fn list_on_server_everywhere(&self) -> Result<Vec<LiveChild>, Failure> {
        let Some(served) = self.kind().served() else { return Ok(Vec::new()) };
        let scope = self.cluster.namespaces();
        self.list_on_server_at(scope.to_list(served.namespaced)).await
    }

    async fn list_on_server_at(
        &self,
        places: Vec<Option<&str>>,
    ) -> Result<Vec<LiveChild>, Failure> {
        let mut children = Vec::new();
        for namespace in places {
            match self.list_on_server(namespace).await {
                Ok(found) => children.extend(found),
                // Its CRD has been uninstalled, and its objects with it.
                Err(failure) if *failure.cause() == Cause::NotServed && self.kind().is_absent() => {
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(children)
    }

    /// The operator may not look outside its scope, so the parent goes without those children.
    fn warn_of_unwatched_namespaces(&self) {
        let record = self.parent_state.lock().record.clone();
        let place = if record.names_any_namespace() {
            if *self.cluster.namespaces() == Namespaces::All {
                return;
            }
            "any namespace that has left the operator's scope".to_owned()
        } else {
            let recorded = record.namespaces.iter().flat_map(|names| names.iter());
            let unwatched: Vec<_> = recorded
                .filter(|name| !name.is_empty() && !self.cluster.is_in_scope(Some(name)))
                .map(String::as_str)
                .collect();
            if unwatched.is_empty() {
                return;
            }
            let shown = unwatched[..unwatched.len().min(NAMES_SHOWN)].join(", ");
            format!("{} namespaces outside the operator's scope ({shown})", unwatched.len())
        };
        let message = format!(
            "its children in {place} are not deleted; they have the label {}={}",
            self.cluster.name.parent_label(),
            self.scope.object.uid()
        );
        self.warn_once("ChildrenLeft", &message);
    }
}
