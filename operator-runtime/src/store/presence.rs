//! Whether an object in the store still exists, and is still this operator's to handle.
//!
//! A DELETED event is only one way to lose sight of an object. Its labels may stop matching the
//! watch's selector, its namespace may leave the operator's scope, or its CRD may be removed. Only
//! a real deletion may run delete handlers, so the store tells these cases apart.
//!
//! The *scope* is the set of namespaces that the operator works in. A *pass* is one worker's turn
//! with an object.

/// What the store knows about an object's existence. Every object starts as `Present`.
///
/// Each variant lists the transitions that start from it. These transitions start from several
/// variants:
///
/// - To `Gone`, from any state: the watch reports a deletion, a list lacks the object, or an object
///   with another UID takes the name. If the watch has a selector, the first two cases may lead to
///   `FilteredOut` instead.
/// - To `OutOfScope`, from any state but `Gone`: the namespace leaves the scope.
/// - To `Suspended` or `NotFound`, from any state but `OutOfScope` and `Gone`: the API server stops
///   serving the resource.
///
/// `removal.rs` makes the transitions away from `Present`, and `TrackedObject::reappear` makes
/// those back to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Presence {
    /// The object exists, as far as we know. Handlers run for it, and caches show it.
    ///
    /// - To `FilteredOut`: a watch with a selector drops the object while work is unfinished.
    /// - To `NotFound`: a worker reads the object and finds it gone.
    Present,

    /// A watch with a selector has reported the object as deleted, but the object may merely have
    /// stopped matching. The object stays because a handler's outcome is unwritten, or because we
    /// know a newer state than the event. The watch no longer delivers the object, so each pass
    /// begins with a get.
    ///
    /// - To `Present`: any state of the object is observed again.
    /// - To `Gone`: the get finds the object gone.
    /// - Out of the store: its work is finished, and the watch has passed its newest state.
    FilteredOut,

    /// A read found the object gone, or its CRD is gone, and the watch has not said so yet. No
    /// handler starts. Watch events that are still on their way do not bring the object back.
    ///
    /// - To `Present`: the object is in the answer to a request that was sent later.
    NotFound,

    /// The resource is served only in other API versions. No handler starts, but running handlers
    /// can still read the object.
    ///
    /// - To `Present`: the object is in the answer to a request that was sent later.
    /// - To `NotFound`: a worker reads the object and finds it gone.
    Suspended,

    /// The object's namespace has left the scope. The object is not deleted. It stays for a last
    /// pass, in which the operator stops handling it.
    ///
    /// - To `Present`: the namespace is back, and its new list or watch shows the object.
    /// - Out of the store: the last pass has ended, or the Lease is no longer held.
    OutOfScope,

    /// The object is deleted. It stays as a *tombstone* until its handlers have seen the deletion,
    /// and never becomes `Present` again.
    ///
    /// - Out of the store: the last pass has ended, or the Lease is no longer held.
    Gone,
}
