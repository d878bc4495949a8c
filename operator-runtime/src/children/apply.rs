//! `apply`: asks core what to do for one child, carries that out, and asks again.
//!
//! Each write is conditional on the state of the child that was judged. If the child has changed
//! since, it is read from the server and judged anew.

use std::{sync::atomic::Ordering, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use operator_core::{
    children::{
        Action, Claim, LiveChild, Reason, Refusal, Refused, Take, bookkeeping, controller, fields,
    },
    client::Verb,
    failure::{Cause, Failure, Policy},
    object::Object,
    planner,
    stored::mark::Mark,
};
use serde_json::Value;

use super::{
    DELETION_POLL,
    brake::Redo,
    client::{ChildClient, TRIES, is_stale},
    conditional::ChangedMeanwhile,
    request::Request,
};
use crate::{Waiting, object_name::ObjectName, store::ChildChange};

/// No stored object has this `resourceVersion`, and an apply that creates ignores it. So an apply
/// with it makes a new object or conflicts, and never takes over somebody else's.
pub(super) const CREATE_ONLY: &str = "1";

/// How soon a handler runs again that has to see a child in `list` first.
const RELIST: Duration = Duration::from_millis(100);

/// What is known while one call of `apply` goes on.
struct Known {
    /// The object that has the child's name.
    live: Option<LiveChild>,
    /// Why the server has refused to apply over `live`.
    refusal: Option<Refusal>,
    /// Why the child is being applied, for the brake's warning.
    redo: Redo,
}

/// How one action has ended.
#[expect(clippy::large_enum_variant, reason = "a box would cost each right child an allocation")]
pub(super) enum Step {
    /// The child is right.
    Done(LiveChild),
    /// There is more to decide.
    Again,
    /// The server has refused the apply.
    Refused(Failure),
    /// The child was not as we knew it.
    Stale,
}

impl From<Result<LiveChild, Failure>> for Step {
    fn from(applied: Result<LiveChild, Failure>) -> Self {
        match applied {
            Ok(child) => Self::Done(child),
            Err(failure) if is_stale(&failure) => Self::Stale,
            Err(failure) => Self::Refused(failure),
        }
    }
}

impl ChildClient {
    pub(super) async fn apply(&self, request: &Request<'_>) -> Result<Object> {
        let mut live = self.stored(&request.name);
        if self.is_recorded(request)
            && request.is_meant_for(live.as_ref())
            && self.decide(request, live.as_ref(), None) == Action::Nothing
            && let Some(child) = live.take()
        {
            return Ok(child.object);
        }
        // Boxed, so that the usual call, which ends above, has a small future.
        let applied = Box::pin(self.write_child(request)).await;
        applied.map_err(|error| {
            self.explain(error, format!("cannot apply {}", self.describe(&request.name)))
        })
    }

    async fn write_child(&self, request: &Request<'_>) -> Result<Object> {
        let was_listed = self.was_listed(&request.name);
        self.record_place(&request.name, &request.mark).await?;
        let child = if request.desired.meta("name").is_some() {
            self.wait_if_newly_listed(request, was_listed)?;
            self.settle_earlier_carrying(request).await?;
            let child = self.converge(request).await?;
            self.finish_carrying(request, child).await?
        } else {
            let collection = self.kind().id.collection_path(request.name.namespace());
            let child =
                self.write(Verb::CREATE, &collection, &self.new_body(request), None).await?;
            self.count("created");
            child
        };
        self.confirm_place(&request.name);
        Ok(child.object)
    }

    /// Whether `list` has shown the handler a child of this name, if there is one.
    fn was_listed(&self, name: &ObjectName) -> bool {
        let is_beside = name.namespace() == self.scope.object.namespace();
        match &self.record_at_call {
            Some(record) => is_beside || record.names(name.namespace()),
            None => self.parent(|parent| parent.trusts(name.namespace())),
        }
    }

    /// After the parent's record was lost, `list` lacks a child in another namespace until that
    /// namespace is recorded again. The handler may have taken the child for missing, and made up
    /// new content for it, such as a password.
    fn wait_if_newly_listed(&self, request: &Request<'_>, was_listed: bool) -> Result<()> {
        let known = self.get(&request.name).and_then(|child| child.mark);
        if !was_listed && known.is_some_and(|mark| mark.applied != request.mark.applied) {
            bail!(Waiting::new("it exists, but was missing from `list` until now").after(RELIST));
        }
        Ok(())
    }

    /// The loop ends: each repair is tried once for a state of the child, and there are at most
    /// [`TRIES`] such states.
    async fn converge(&self, request: &Request<'_>) -> Result<LiveChild> {
        let redo = Redo::Applied(Reason::Changed);
        let mut known = Known { live: self.stored(&request.name), refusal: None, redo };
        let mut reads = 0;
        loop {
            if !request.is_meant_for(known.live.as_ref()) {
                // The caller may have read the child from the server, ahead of the store.
                ensure!(reads == 0, ChangedMeanwhile);
                reads += 1;
                known.live = self.read(&request.name).await?;
                continue;
            }
            let action = self.decide(request, known.live.as_ref(), known.refusal.as_ref());
            match self.carry_out(action, request, &mut known).await? {
                Step::Done(child) => return Ok(child),
                Step::Again => {}
                Step::Refused(failure) => {
                    let tried = known.refusal.take().map(|earlier| earlier.tried);
                    known.refusal = Some(Refusal { failure, tried: tried.unwrap_or_default() });
                }
                Step::Stale if reads < TRIES => {
                    reads += 1;
                    known.live = self.read(&request.name).await?;
                    known.refusal = None;
                }
                Step::Stale => bail!("it keeps changing"),
            }
        }
    }

    async fn carry_out(
        &self,
        action: Action,
        request: &Request<'_>,
        known: &mut Known,
    ) -> Result<Step> {
        let desired = Some(request.mark.applied);
        let Some(live) = &mut known.live else {
            debug_assert_eq!(action, Action::Create);
            self.wait_for_brake(&request.name, desired, &Redo::Deleted)?;
            return self.create(request, &Redo::Deleted).await;
        };
        if known.refusal.is_none() && self.needs_a_fresh_read(&action, request, live) {
            return Ok(Step::Stale);
        }
        let before = live.object.version();
        let step = match action {
            Action::Nothing => return Ok(Step::Done(live.clone())),
            Action::Create => bail!("it exists already"),
            Action::Wait => return Err(self.wait_for_deletion(&live.object)),
            Action::Refuse(why) => return Err(refused(why, request, known.refusal.take())),
            Action::Take(Take::Back(mark)) => {
                let Some(marked) = self.take_back(live, *mark, request.policy).await? else {
                    return Ok(Step::Stale);
                };
                *live = marked;
                return Ok(Step::Again);
            }
            Action::Replace(propagation) => return self.replace(request, live, propagation).await,
            Action::Take(Take::Adopt) => self.apply_over(request, live, |_| {}).await?,
            Action::Apply(reason) => {
                known.redo = Redo::Applied(reason);
                self.wait_for_brake(&request.name, desired, &known.redo)?;
                self.apply_over(request, live, |_| {}).await?
            }
            Action::Repair(repair) => {
                let Some(refusal) = &mut known.refusal else { bail!("there is nothing to repair") };
                refusal.tried.push(repair);
                self.repair(repair, request, live, &refusal.failure).await?
            }
        };
        if let Step::Done(child) = &step
            && child.object.version() != before
        {
            self.count("applied");
            self.count_write(&request.name, desired, &known.redo);
        }
        Ok(step)
    }

    /// The store may lag, and it lacks most of `managedFields`. A plain apply can go by it, since
    /// the apply is conditional, and conflicts if the store was behind.
    fn needs_a_fresh_read(&self, action: &Action, request: &Request<'_>, live: &LiveChild) -> bool {
        match action {
            _ if live.is_fresh() => false,
            Action::Nothing => false,
            Action::Apply(_) => {
                fields::may_change_before_apply(live, &request.desired, &request.mark)
            }
            _ => true,
        }
    }

    /// `redo` is the cause to name if this child has to be created again and again.
    pub(super) async fn create(&self, request: &Request<'_>, redo: &Redo) -> Result<Step> {
        // A reconciler with `while_deleting` would otherwise undo a delete handler's `delete_all`.
        let is_reconciler = self.context.call.run.cause == planner::Cause::Reconcile;
        if is_reconciler && self.parent_state.lock().is_torn_down(self.kind().index) {
            return Err(
                Waiting::new("a delete handler is deleting the children of this kind").into()
            );
        }
        let mut body = self.new_body(request);
        body["metadata"]["resourceVersion"] = CREATE_ONLY.into();
        match self.write(Verb::APPLY, &self.path(&request.name), &body, None).await {
            Ok(child) => {
                self.count("created");
                // What `ensure` makes may differ each time, as a password does.
                let desired = if request.mark.ensured { None } else { Some(request.mark.applied) };
                self.count_write(&request.name, desired, redo);
                Ok(Step::Done(child))
            }
            // It was made meanwhile, perhaps by a request of ours whose reply was lost.
            Err(failure) if *failure.cause() == Cause::Conflict => Ok(Step::Stale),
            Err(failure) => Err(failure.into()),
        }
    }

    /// The error for a handler whose child's name is still taken by an object that is being
    /// deleted.
    pub(super) fn wait_for_deletion(&self, child: &Object) -> anyhow::Error {
        // Even if this handler deleted it, it now needs to hear when it is gone.
        if let Some(own_writes) = &self.scope.own_writes {
            own_writes.take(ChildChange::gone(child.uid()));
        }
        Waiting::new("its predecessor is still being deleted").after(DELETION_POLL).into()
    }

    /// Applies the desired object over `live`, after `adjust` has had its say on the body. `live`
    /// follows the writes that prepare for that.
    pub(super) async fn apply_over(
        &self,
        request: &Request<'_>,
        live: &mut LiveChild,
        adjust: impl FnOnce(&mut Value),
    ) -> Result<Step> {
        let mark = self.mark_over(request, Some(live));
        let is_adopted = self.parent(|parent| parent.claim(live)) == Claim::Unowned;
        let mut owned = self.parent(|parent| parent.should_own(&mark, request.name.namespace()));
        // After `--cascade=orphan`, a new owner reference would have the child deleted after all.
        let gains_owner = owned && controller(&live.object).is_none();
        if (gains_owner || is_adopted) && self.parent_is_deleting().await? {
            if is_adopted {
                bail!("it is not taken, since this parent is being deleted");
            }
            owned = false;
        }
        let mut body = self.body(request, &mark, owned);
        adjust(&mut body);
        if is_adopted {
            return Ok(self.adopt(request, live, body).await.into());
        }
        if let Some(metadata) = self.metadata_before_apply(request, live, &mark) {
            match self.amend(&live.object, metadata).await {
                Ok(amended) => *live = amended,
                refused => return Ok(refused.into()),
            }
        }
        Ok(self.send_apply(request, live, body).await.into())
    }

    /// Takes over the fields of those who made `live`, and applies. The marks come only with the
    /// apply, so an object whose adoption is refused does not become a child.
    async fn adopt(
        &self,
        request: &Request<'_>,
        live: &mut LiveChild,
        body: Value,
    ) -> Result<LiveChild, Failure> {
        let dry_run = conditional(body.clone(), live);
        self.send(Verb::APPLY.dry_run(), &self.path(&request.name), &dry_run).await?;
        let mut entries_before = None;
        if let Some(entries) = fields::adopted(live, &self.cluster.name) {
            entries_before = Some(fields::unchanged(live));
            *live = self.set_managed_fields(&live.object, entries).await?;
        }
        let applied = self.send_apply(request, live, body).await;
        match (&applied, entries_before) {
            (Ok(_), _) => tracing::info!("took {} as a child", self.describe(&request.name)),
            // The dry run could not show the removal of the fields that were taken over.
            (Err(failure), Some(entries)) if failure.policy() == Policy::GiveUp => {
                *live = self.set_managed_fields(&live.object, entries).await?;
            }
            (Err(_), _) => {}
        }
        applied
    }

    async fn send_apply(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
        body: Value,
    ) -> Result<LiveChild, Failure> {
        let path = self.path(&request.name);
        let mut body = conditional(body, live);
        self.keep_old_bookkeeping(&mut body, &live.object, &path).await?;
        let applied = self.write(Verb::APPLY, &path, &body, Some(&live.object)).await?;
        let lacks_entry = applied.managers.our_fields.is_none();
        self.kind().children.lacks_managed_fields.store(lacks_entry, Ordering::Relaxed);
        Ok(applied)
    }

    /// The patch for what an apply cannot do: change who holds a field, and remove an owner
    /// reference that another manager holds from a child that is now to be kept.
    fn metadata_before_apply(
        &self,
        request: &Request<'_>,
        live: &LiveChild,
        mark: &Mark,
    ) -> Option<Value> {
        let mut metadata = Value::Null;
        if mark.keep && controller(&live.object).is_some() {
            let kept = Mark { keep: true, ..live.mark.as_ref().unwrap_or(mark).clone() };
            let change = self.parent(|parent| parent.remark(&live.object, Some(&kept), false));
            metadata = change.unwrap_or_default();
        }
        if live.is_fresh()
            && fields::may_change_before_apply(live, &request.desired, mark)
            && let Some(entries) =
                fields::before_apply(live, &request.desired, mark, &self.cluster.name)
        {
            metadata["managedFields"] = entries;
        }
        if metadata.is_null() { None } else { Some(metadata) }
    }

    /// Earlier releases let bookkeeping and tools' marks into pod templates, where they stay until
    /// the template changes anyway. A dry run shows which templates do.
    async fn keep_old_bookkeeping(
        &self,
        body: &mut Value,
        child: &Object,
        path: &str,
    ) -> Result<(), Failure> {
        let mut with_all = body.clone();
        if !bookkeeping::carry(&mut with_all, child.value(), &|_| true).is_empty() {
            match self.send(Verb::APPLY.dry_run(), path, &with_all).await {
                Ok(reply) => {
                    let result = self.parse(&reply)?.object;
                    bookkeeping::carry(body, child.value(), &|template| {
                        result.value().pointer(template) == child.value().pointer(template)
                    });
                    return Ok(());
                }
                // The apply that follows is refused too, and that refusal is dealt with.
                Err(failure) if failure.policy() == Policy::GiveUp => {}
                Err(failure) => return Err(failure),
            }
        }
        *body = with_all;
        Ok(())
    }
}

/// Makes the body of an apply conditional on this state of the child.
fn conditional(mut body: Value, live: &LiveChild) -> Value {
    body["metadata"]["uid"] = live.object.uid().into();
    body["metadata"]["resourceVersion"] = live.object.resource_version().into();
    body
}

fn refused(why: Refused, request: &Request<'_>, refusal: Option<Refusal>) -> anyhow::Error {
    let by_server = match refusal {
        Some(refusal) => anyhow::Error::from(refusal.failure),
        None => anyhow!("the server has refused it"),
    };
    match why {
        Refused::Foreign(whose) => anyhow!(whose),
        Refused::Unowned => request.policy.refusal_to_adopt(),
        Refused::ByServer => by_server,
        Refused::NotReplaced(why) => by_server.context(why),
    }
}
