//! Brings one child to the state that a handler wants: `apply` and `ensure`.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use operator_core::{
    backoff::Backoff,
    children::{self, Drift, bookkeeping, fields, refusal},
    client::{DryRun, Verb, garbled},
    failure::{Cause, Failure, Policy},
    json::{patch, raw::RawObject},
    object::Object,
    planner::HandlerKind,
    stored::mark::{self, Mark},
};
use serde_json::{Value, json};

use super::{
    WriteOptions,
    client::{ChildClient, ExistingObject, TRIES, is_outage, is_stale},
};
use crate::{
    Permanent, Waiting, clock,
    object_name::ObjectName,
    store::{ChildChange, Reverts},
};

/// No stored object has this version, and an apply that creates ignores it. So an apply with it
/// makes a new object or conflicts, and never takes over somebody else's.
const CREATE_ONLY: &str = "1";
/// A field that has to be restored this often in a row is one that another controller sets too.
const REVERTS_BEFORE_BACK_OFF: u32 = 5;
/// A field that has stayed as we set it for this long is no longer contested.
const PEACE: Duration = Duration::from_secs(60);
const DELETION_POLL: Duration = Duration::from_secs(2);
const RELIST: Duration = Duration::from_millis(100);

/// A child as its handler wants it, without marks.
struct Wanted {
    value: Value,
    /// For a generated name, the prefix and a `*`.
    name: ObjectName,
    mark: Mark,
    /// The fingerprint of the call of `apply`.
    call: Option<u64>,
}

impl Wanted {
    /// A child that is to be kept must have no controller.
    fn has_stray_owner(&self, child: &Object) -> bool {
        self.mark.keep && mark::controller(child).is_some()
    }
}

/// An error for the handler. A child that is invalid stays so, and is not retried.
fn explain(error: anyhow::Error, what: String) -> anyhow::Error {
    let is_invalid = error.downcast_ref().is_some_and(refusal::is_lasting);
    if is_invalid { error.context(Permanent::new(what)) } else { error.context(what) }
}

impl ChildClient {
    pub(super) async fn apply(
        &self,
        value: Value,
        call: u64,
        policy: &WriteOptions,
    ) -> Result<Object> {
        let wanted = Wanted { call: Some(call), ..self.prepare(value, policy)? };
        let applied = async {
            if wanted.value["metadata"]["name"].is_string() {
                return self.apply_named(&wanted, policy).await;
            }
            self.record_namespaces(&[wanted.name.namespace()], policy.keep).await?;
            let path = self.kind().id.collection_path(wanted.name.namespace());
            Ok(self.write(Verb::CREATE, &path, &self.body(&wanted, None, true), None).await?.object)
        };
        applied.await.map_err(|error| {
            explain(error, format!("cannot apply {}", self.describe(&wanted.name)))
        })
    }

    pub(super) async fn ensure(
        &self,
        name: ObjectName,
        make: impl FnOnce() -> Result<Value>,
        policy: &WriteOptions,
    ) -> Result<Object> {
        let name = self.locate(name)?;
        let what = || format!("cannot ensure {}", self.describe(&name));
        if let Some(child) = self
            .find_ensured(&name, self.get(&name), policy)
            .await
            .map_err(|error| explain(error, what()))?
        {
            return Ok(child);
        }
        let mut value = make()?;
        self.note_secrets(&serde_json::to_vec(&value)?);
        let given = |key: &str| value["metadata"][key].as_str().filter(|given| !given.is_empty());
        let is_elsewhere =
            name.namespace().zip(given("namespace")).is_some_and(|(asked, given)| asked != given);
        if is_elsewhere || given("name").is_some_and(|given| given != name.name()) {
            bail!(Permanent::new(format!(
                "{}: the object that was made has another name or namespace; leave those out",
                what()
            )));
        }
        patch::merge(
            &mut value,
            &json!({"metadata": {"name": name.name(), "namespace": name.namespace()}}),
        );
        let mut wanted = self.prepare(value, policy)?;
        wanted.mark.ensured = true;
        let created = async {
            self.record_namespaces(&[name.namespace()], policy.keep).await?;
            match self.create(&wanted).await {
                // It was made meanwhile, perhaps by a request of ours whose reply was lost.
                Err(error) if is_stale(&error) => {
                    self.find_ensured(&name, None, policy).await?.ok_or(error)
                }
                created => created,
            }
        };
        created.await.map_err(|error| explain(error, what()))
    }

    /// The child of this name with its marks in order; `None` if the server says that there is
    /// none.
    async fn find_ensured(
        &self,
        name: &ObjectName,
        mut known: Option<ExistingObject>,
        policy: &WriteOptions,
    ) -> Result<Option<Object>> {
        for _ in 0..TRIES {
            let child = match known.take() {
                Some(child) => child,
                None => match self.read(name).await? {
                    Some(child) => child,
                    None => return Ok(None),
                },
            };
            let marked = async {
                self.wait_if_deleting(&child.object)?;
                let child = self.take(child, policy, false).await?;
                let known = self
                    .mark_on(&child.object)
                    .unwrap_or_else(|| self.new_mark(self.handler(), name.key()));
                let mark = Mark {
                    ensured: true,
                    restored: false,
                    keep: policy.keep || known.keep,
                    ..known
                };
                self.set_mark(child, &mark, None).await
            };
            match marked.await {
                Err(error) if is_stale(&error) => {}
                marked => return marked.map(|child| Some(child.object)),
            }
        }
        bail!("it keeps changing")
    }

    fn prepare(&self, mut value: Value, policy: &WriteOptions) -> Result<Wanted> {
        children::strip_server_fields(&mut value, self.kind().id.is_secret());
        bookkeeping::strip(&mut value);
        let text = |key: &str| value["metadata"][key].as_str().map(str::to_owned);
        let Some(name) = text("name").or(text("generateName").map(|prefix| format!("{prefix}*")))
        else {
            bail!(Permanent::new("a child needs a metadata.name or a metadata.generateName"));
        };
        let name = self.locate(ObjectName { namespace: text("namespace"), name })?;
        patch::merge(&mut value, &json!({"metadata": {"namespace": name.namespace()}}));
        // A type from `resource!` does not know its kind.
        if let Some(served) = self.kind().served() {
            patch::merge(
                &mut value,
                &json!({"apiVersion": served.api_version, "kind": served.kind}),
            );
        }
        let applied = self.parents().rules.key.salted(self.scope.object.uid()).of(Some(&value));
        let mark = Mark { applied, keep: policy.keep, ..self.new_mark(self.handler(), name.key()) };
        Ok(Wanted { value, name, mark, call: None })
    }

    /// `wanted` with its marks, to go over `live`. It gets an owner reference only if it `may_own`.
    fn body(&self, wanted: &Wanted, live: Option<&Object>, may_own: bool) -> Value {
        self.with_marks(wanted.value.clone(), wanted, live, may_own)
    }

    fn with_marks(
        &self,
        mut body: Value,
        wanted: &Wanted,
        live: Option<&Object>,
        may_own: bool,
    ) -> Value {
        let repeats = |name: &str| {
            self.has_handler(name, |kind| {
                matches!(
                    kind,
                    HandlerKind::Reconcile
                        | HandlerKind::Timer(_)
                        | HandlerKind::Daemon { .. }
                        | HandlerKind::Event
                )
            })
        };
        let mut mark = wanted.mark.clone();
        if let Some(known) = live.and_then(|live| self.mark_on(live)) {
            mark = mark.replacing(&known, repeats);
        }
        let owned =
            may_own && !mark.keep && children::can_own(&self.scope.object, wanted.name.namespace());
        self.parent(|parent| parent.set_owner(&mut body, &mark, owned));
        body
    }

    async fn apply_named(&self, wanted: &Wanted, policy: &WriteOptions) -> Result<Object> {
        let mut known = self.get(&wanted.name);
        if let Some(child) = known.take_if(|child| self.is_right(wanted, child)) {
            return Ok(child.object);
        }
        let was_listed = known.is_some();
        self.record_namespaces(&[wanted.name.namespace()], policy.keep).await?;
        // After the record was lost, the handler may have taken this child for missing, and made up
        // its content.
        let has_other_content = |child: ExistingObject| {
            self.mark_on(&child.object).is_some_and(|mark| mark.applied != wanted.mark.applied)
        };
        if !was_listed && self.get(&wanted.name).is_some_and(has_other_content) {
            bail!(Waiting::new("it exists, but was missing from `list` until now").after(RELIST));
        }
        // The first try trusts the store. After a conflict or a 404, the child is read from the
        // server.
        for attempt in 0..TRIES {
            if attempt > 0 || (known.is_none() && self.stored(&wanted.name).is_some()) {
                known = self.read(&wanted.name).await?;
            }
            let applied = match known.take() {
                Some(child) => self.update(wanted, child, policy).await,
                None => self.create(wanted).await,
            };
            match applied {
                Err(error) if is_stale(&error) => {}
                applied => return applied,
            }
        }
        bail!("it keeps changing")
    }

    fn is_right(&self, wanted: &Wanted, child: &ExistingObject) -> bool {
        let applied = self.with_state(&child.object, |state| state.applied).flatten();
        let fingerprint =
            applied.filter(|(digest, _)| *digest == wanted.mark.applied).map(|(_, body)| body);
        let metadata = patch::under("metadata", wanted.value["metadata"].clone());
        let has_stray_owner = wanted.has_stray_owner(&child.object);
        let is_right = !has_stray_owner
            && children::has_metadata_of(
                &self.with_marks(metadata, wanted, Some(&child.object), true),
                &child.object,
            )
            && children::has_body_of(&wanted.value, &child.object, fingerprint, &child.managers());
        if is_right {
            self.remember(wanted, &child.object);
            if let Some(call) = wanted.call {
                self.note_no_op(call, &child.object);
            }
        }
        is_right
    }

    fn remember(&self, wanted: &Wanted, child: &Object) {
        let applied = Some((wanted.mark.applied, children::body_fingerprint(child)));
        self.with_state(child, |state| state.applied = applied);
    }

    /// Notes a state that a write of `body` has made. A webhook may have taken out some of its
    /// metadata.
    fn remember_written(&self, wanted: &Wanted, body: &Value, child: &Object) {
        self.remember(wanted, child);
        let is_right = || {
            children::has_metadata_of(body, child)
                && !wanted.has_stray_owner(child)
                && self.parent(|parent| parent.has(child))
        };
        if let Some(call) = wanted.call.filter(|_| is_right()) {
            self.note_no_op(call, child);
        }
    }

    async fn create(&self, wanted: &Wanted) -> Result<Object> {
        let mut body = self.body(wanted, None, true);
        body["metadata"]["resourceVersion"] = CREATE_ONLY.into();
        let child = self.write(Verb::APPLY, &self.path(&wanted.name), &body, None).await?.object;
        if let Some(metadata) = body["metadata"].as_object_mut() {
            metadata.remove("resourceVersion");
        }
        self.remember_written(wanted, &body, &child);
        Ok(child)
    }

    fn wait_if_deleting(&self, child: &Object) -> Result<()> {
        if !child.is_deleting() {
            return Ok(());
        }
        // Even if this handler deleted it, it now needs to hear when it is gone.
        if let Some(own_writes) = &self.scope.own_writes {
            own_writes.take(ChildChange::gone(child.uid()));
        }
        bail!(Waiting::new("its predecessor is still being deleted").after(DELETION_POLL))
    }

    async fn update(
        &self,
        wanted: &Wanted,
        child: ExistingObject,
        policy: &WriteOptions,
    ) -> Result<Object> {
        self.wait_if_deleting(&child.object)?;
        let child = self.take(child, policy, true).await?;
        // Restoring the owner reference of an orphaned child would make the garbage collector
        // delete it.
        let lacks_owner = children::can_own(&self.scope.object, wanted.name.namespace())
            && mark::controller(&child.object).is_none();
        let may_own = policy.keep || !lacks_owner || !self.parent_is_deleting().await?;
        let is_same_wish =
            self.mark_on(&child.object).is_some_and(|mark| mark.applied == wanted.mark.applied);
        let mut body = self.body(wanted, Some(&child.object), may_own);
        let drift = children::drift(&body, &child.object, &self.other_managers(&child))
            .filter(|_| is_same_wish);
        let is_untouched = drift.as_ref().is_none_or(|drift| drift.manager.is_none());
        self.back_off_if_contested(&child.object, drift.as_ref())?;
        let child = self.make_way(wanted, child, is_same_wish).await?;

        let path = self.path(&wanted.name);
        body["metadata"]["uid"] = child.uid().into();
        self.keep_old_bookkeeping(&mut body, &child, &path).await?;
        let mut applied = self.write(Verb::APPLY, &path, &body, Some(&child)).await;
        if let Err(failure) = &applied
            && let Some(repair) = refusal::repair(&body, &child, failure)
        {
            match self.dry_create(wanted).await {
                Err(create) if refusal::at_fault(failure, &create) || is_outage(&create) => {
                    return Err(create.into());
                }
                _ => {}
            }
            applied = match self.write(Verb::AMEND, &path, &repair, Some(&child)).await {
                // The server has not stored the repair, and would refuse the apply again.
                Ok(repaired) if self.cluster.api.session().is_dry_run() => {
                    DryRun::cannot_predict(format!(
                        "the second of the two writes that {path} needs"
                    ));
                    Ok(repaired)
                }
                Ok(repaired) => self.write(Verb::APPLY, &path, &body, Some(&repaired.object)).await,
                refused => refused,
            };
        }
        let applied = match applied {
            // The handler wants what it wanted before, and nobody can have changed an immutable
            // field since. So admission made the difference, as by mirroring a Job's image.
            Err(failure) if failure.is_immutable() && is_same_wish && is_untouched => child.clone(),
            Err(failure) if failure.is_immutable() && policy.recreate && !is_same_wish => {
                return self.replace(wanted, &child, failure).await;
            }
            applied => applied?.object,
        };
        self.remember(wanted, &applied);
        if let Some(drift) = drift.filter(|_| applied.version() != child.version()) {
            self.count_revert(&wanted.name, &applied, drift);
        }
        Ok(applied)
    }

    /// Takes out of the child what an apply could not: others' hold on the fields that it is to
    /// drop, and the owner reference of a child that is now to be kept.
    async fn make_way(
        &self,
        wanted: &Wanted,
        mut child: ExistingObject,
        is_same_wish: bool,
    ) -> Result<Object> {
        let has_stray_owner = wanted.has_stray_owner(&child.object);
        if !has_stray_owner && (is_same_wish || self.other_managers(&child).is_empty()) {
            return Ok(child.object);
        }
        if !child.is_fresh {
            let fresh = self
                .read(&wanted.name)
                .await?
                .filter(|fresh| fresh.object.uid() == child.object.uid());
            child = fresh.ok_or(Failure::new(Cause::Gone, "it is gone"))?;
        }
        let mut metadata = Value::Null;
        if has_stray_owner {
            let mark = Mark {
                keep: true,
                ..self.mark_on(&child.object).unwrap_or_else(|| wanted.mark.clone())
            };
            metadata = self
                .parent(|parent| parent.remark(&child.object, Some(&mark), false))
                .unwrap_or_default();
        }
        if let Some(entries) =
            fields::exclusive(&child.object, &child.managers(), &self.cluster.name)
        {
            metadata["managedFields"] = entries;
        }
        Ok(if metadata.is_null() {
            child.object
        } else {
            self.amend(&child.object, metadata).await?.object
        })
    }

    /// An earlier release let bookkeeping into templates. A dry run shows which of them change
    /// anyway.
    async fn keep_old_bookkeeping(
        &self,
        body: &mut Value,
        child: &Object,
        path: &str,
    ) -> Result<()> {
        let mut with_all = body.clone();
        if !bookkeeping::carry(&mut with_all, child.value(), &|_| true).is_empty() {
            match self.send(Verb::APPLY.dry_run(), path, &with_all).await {
                Ok(reply) => {
                    let result = self.parse(&RawObject::parse(&reply).ok_or_else(garbled)?).object;
                    bookkeeping::carry(body, child.value(), &|at| {
                        result.value().pointer(at) == child.value().pointer(at)
                    });
                    return Ok(());
                }
                // The apply that follows is refused too, and deals with that.
                Err(failure) if failure.policy() == Policy::GiveUp => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        *body = with_all;
        Ok(())
    }

    /// Deletes a child whose immutable field must change, and makes it anew. After a crash in
    /// between, the handler runs again and finds it missing.
    async fn replace(&self, wanted: &Wanted, child: &Object, refused: Failure) -> Result<Object> {
        let propagation = refusal::replacement(&self.kind().id, &wanted.value, child)
            .map_err(|why| anyhow::Error::from(refused).context(why))?;
        self.dry_create(wanted)
            .await
            .context("it stays as it is, since its replacement would be refused")?;
        if self.parent_is_deleting().await? {
            bail!("it is not replaced, since its parent is being deleted");
        }
        tracing::info!(
            "replacing {}, since an immutable field must change",
            self.describe(&wanted.name)
        );
        self.delete(child, propagation).await?;
        if let Some(old) = self.read(&wanted.name).await? {
            self.wait_if_deleting(&old.object)?;
        }
        self.create(wanted).await
    }

    /// The server validates a create before it finds the name taken.
    async fn dry_create(&self, wanted: &Wanted) -> Result<(), Failure> {
        let collection = self.kind().id.collection_path(wanted.name.namespace());
        match self.send(Verb::CREATE.dry_run(), &collection, &self.body(wanted, None, true)).await {
            Err(failure) if *failure.cause() != Cause::AlreadyExists => Err(failure),
            _ => Ok(()),
        }
    }

    fn back_off_if_contested(&self, child: &Object, drift: Option<&Drift>) -> Result<()> {
        let reverts = self.with_state(child, |state| state.reverts.clone()).flatten();
        let Some(reverts) = reverts.filter(|reverts| Some(&reverts.drift) == drift) else {
            return Ok(());
        };
        match reverts.next.since(clock::now()) {
            Duration::ZERO => Ok(()),
            wait => bail!(Waiting::new(contest(&reverts.drift)).after(wait)),
        }
    }

    fn count_revert(&self, name: &ObjectName, child: &Object, drift: Drift) {
        let now = clock::now();
        let count = self.with_state(child, |state| {
            let earlier = state
                .reverts
                .take()
                .filter(|earlier| earlier.drift == drift && now < earlier.next + PEACE);
            let count = earlier.map_or(1, |earlier| earlier.count.saturating_add(1));
            let wait = count
                .checked_sub(REVERTS_BEFORE_BACK_OFF)
                .map(|excess| Backoff::HANDLER.delay(excess + 1, child.uid()));
            state.reverts = Some(Box::new(Reverts {
                drift: drift.clone(),
                count,
                next: now + wait.unwrap_or_default(),
            }));
            count
        });
        if count == Some(REVERTS_BEFORE_BACK_OFF) {
            let advice = "it is restored less and less often; stop one of the two from setting it";
            self.warn(
                "FieldContested",
                &format!("{}: {}; {advice}", self.describe(name), contest(&drift)),
            );
        }
    }
}

fn contest(Drift { field, manager }: &Drift) -> String {
    match manager {
        Some(manager) => format!("{manager} keeps changing {field}"),
        None => format!("another writer keeps changing {field}"),
    }
}
