//! What an attribute registers.

use std::{
    any::{TypeId, type_name},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    planner::{Errors, Expect},
    resource::ResourceId,
};

use crate::{
    config::CacheKey,
    decode::{Decodable, Decoder, Erased, decoder},
    extract::{Context, Extract, Needs, ObjectName, index::IndexFn},
    handler::callable::Callable,
    store::{AnyIndex, Table},
};

/// Every attribute in the binary. The linker collects them, in no fixed order.
#[linkme::distributed_slice]
pub static REGISTRY: [fn() -> Registration];

type NewTable = fn() -> Arc<dyn AnyIndex>;
type Predicate = Arc<dyn Fn(&Erased) -> bool + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribute {
    Create,
    Update,
    Field,
    Delete,
    Resume,
    Event,
    Reconcile,
    Timer,
    Daemon,
    Index,
    Startup,
    Cleanup,
    Login,
    Probe,
    Validate,
    Mutate,
    Convert,
    Source,
}

impl Attribute {
    pub(crate) fn is_admission(self) -> bool {
        matches!(self, Self::Validate | Self::Mutate)
    }

    pub(crate) fn is_webhook(self) -> bool {
        self.is_admission() || self == Self::Convert
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailurePolicy {
    Fail,
    Ignore,
}

/// An attribute's options, which the macro has checked.
#[derive(Default)]
pub struct Options {
    pub id: Option<&'static str>,
    pub labels: Option<&'static str>,
    pub annotations: Option<&'static str>,
    pub fields: Option<&'static str>,
    pub field: &'static [&'static str],
    pub value: Option<Expect>,
    pub old: Option<Expect>,
    pub new: Option<Expect>,
    pub sensitive: &'static [&'static str],
    pub status: Option<&'static str>,
    pub replace: Option<bool>,
    pub condition: Option<&'static str>,
    pub edited_conditions: &'static [&'static str],
    pub retries: Option<u32>,
    pub backoff: Option<Duration>,
    pub timeout: Option<Duration>,
    pub deadline: Option<Duration>,
    pub errors: Option<Errors>,
    pub concurrency: Option<u32>,
    pub rate: Option<&'static str>,
    pub debounce: Option<Duration>,
    pub plannable: Option<bool>,
    pub on_failure: Option<Callable>,
    pub finally: Option<Callable>,
    pub optional: Option<bool>,
    pub unmatched: Option<bool>,
    pub interval: Option<Duration>,
    pub cron: Option<&'static str>,
    pub initial_delay: Option<Duration>,
    pub idle: Option<Duration>,
    pub sharp: Option<bool>,
    pub grace: Option<Duration>,
    pub operations: &'static [&'static str],
    pub subresource: Option<&'static str>,
    pub side_effects: Option<bool>,
    pub failure_policy: Option<FailurePolicy>,
    pub system_namespaces: Option<bool>,
}

type Map = dyn Fn(&[u8], &Context) -> anyhow::Result<Vec<ObjectName>> + Send + Sync;

/// One `watches(..)` of a reconciler.
pub(crate) struct RelatedWatch {
    pub(crate) cache: CacheKey,
    /// `None` wakes every object.
    pub(crate) map: Option<Arc<Map>>,
    pub(crate) needs: Needs,
}

pub struct Registration {
    pub options: Options,
    pub returns_a_value: bool,
    /// That of the crate that holds it.
    pub crate_version: Option<&'static str>,
    pub(crate) attribute: Attribute,
    pub(crate) function: &'static str,
    /// Module, file and line.
    pub(crate) place: (&'static str, &'static str, u32),
    pub(crate) call: Callable,
    pub(crate) subject: Option<(ResourceId, Decoder)>,
    /// The first parameter's type is the resource's own.
    pub(crate) is_typed: bool,
    /// It is a `PartialObjectMeta`.
    pub(crate) metadata_only: bool,
    pub(crate) when: Option<Predicate>,
    pub(crate) watches: Vec<RelatedWatch>,
    pub(crate) index: Option<(TypeId, NewTable)>,
    pub(crate) needs: Needs,
}

impl Registration {
    pub fn new(
        attribute: Attribute,
        function: &'static str,
        place: (&'static str, &'static str, u32),
        call: Callable,
    ) -> Self {
        let (options, needs) = Default::default();
        Self {
            options,
            returns_a_value: false,
            crate_version: None,
            attribute,
            function,
            place,
            call,
            subject: None,
            is_typed: false,
            metadata_only: false,
            when: None,
            watches: Vec::new(),
            index: None,
            needs,
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.options.id.unwrap_or(self.function)
    }

    /// The function's name and location, for error messages.
    pub(crate) fn describe(&self) -> String {
        format!("`{}` ({}:{})", self.function, self.place.1, self.place.2)
    }
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say which resource it is",
    label = "not a built-in or `#[derive(CustomResource)]` type",
    note = "use the generated type (`Database`, not `DatabaseSpec`), or name the resource in the \
            attribute, like `#[on::create(\"velero.io\", \"v1\", \"backups\")]`"
)]
pub trait Typed: Decodable {
    fn resource(needs: &mut Needs) -> ResourceId;
    fn metadata_only() -> bool;
}

#[diagnostic::do_not_recommend]
impl<K: kube::Resource + Decodable> Typed for K
where
    K::DynamicType: Static,
{
    fn resource(needs: &mut Needs) -> ResourceId {
        needs.resource::<K>(&K::DynamicType::value())
    }

    fn metadata_only() -> bool {
        K::metadata_api()
    }
}

/// A bound rather than an equality, so that `DynamicObject` gets the message above.
pub trait Static {
    fn value() -> Self;
}

impl Static for () {
    fn value() {}
}

pub fn typed<K: Typed>(registration: &mut Registration) {
    registration.subject = Some((K::resource(&mut registration.needs), decoder::<K>()));
    registration.is_typed = true;
    registration.metadata_only = K::metadata_only();
}

pub fn named<K: Decodable>(
    registration: &mut Registration,
    group: &str,
    version: &str,
    plural: &str,
) {
    registration.subject = Some((ResourceId::new(group, version, plural), decoder::<K>()));
}

pub fn when<K: 'static>(registration: &mut Registration, predicate: fn(&K) -> bool) {
    registration.when = Some(Arc::new(move |object| object.downcast_ref().is_some_and(predicate)));
}

pub fn index<F: IndexFn>(registration: &mut Registration) {
    registration.index =
        Some((TypeId::of::<F>(), || Arc::new(Table::<F::Key, F::Value>::default())));
}

pub fn declare<E: Extract>(registration: &mut Registration) {
    E::declare(&mut registration.needs);
}

pub fn extract<E: Extract>(context: &Context) -> anyhow::Result<E> {
    E::extract(context)
}

pub fn object<K: 'static>(context: &Context) -> anyhow::Result<&K> {
    let object = context.0.decoded.downcast_ref();
    object.ok_or_else(|| anyhow::anyhow!("the object is not a {}", type_name::<K>()))
}
