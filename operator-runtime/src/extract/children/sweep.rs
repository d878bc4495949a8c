//! The built-in delete handler for children that the garbage collector cannot find.

use operator_core::children::{can_own, is_orphaned};

use super::client::{ChildClient, first_of};
use crate::{
    extract::Context,
    handler::callable::{Read, Returned},
};

pub(crate) async fn sweep(context: Context) -> anyhow::Result<Read> {
    let (parent, parents) = context.scope()?;
    let clients = parents
        .child_kinds
        .iter()
        .map(|kind| ChildClient::new(&context, *kind))
        .collect::<anyhow::Result<Vec<_>>>()?;
    // If the operator was down during the deletion, this is the only remaining sign of `--cascade=orphan`.
    if clients.iter().flat_map(ChildClient::list).any(|child| is_orphaned(&child, &parent.object)) {
        return Ok(Returned::default().into());
    }
    let mut errors = Vec::new();
    for client in &clients {
        errors.extend(client.delete_all(|child| !can_own(&parent.object, child.namespace())).await);
    }
    first_of(errors).map(|()| Returned::default().into())
}
