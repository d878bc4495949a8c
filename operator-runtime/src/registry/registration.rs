//! What an attribute registers, and the functions with which the generated code fills that in.
//!
//! `#[on::create]` adds a function to [`REGISTRY`] that builds a [`Registration`]. The functions at
//! the end of this file are generic over the user's types. They erase those types, and their trait
//! bounds give the compile errors for a type that does not fit.

use std::{
    any::{TypeId, type_name},
    fmt::Display,
    sync::Arc,
    time::Duration,
};

pub use operator_core::syntax::attribute::Attribute;
use operator_core::{
    planner::{Errors, Expect, Missed},
    resource::ResourceId,
};

use crate::{
    Error,
    config::CacheKey,
    decode::{Decodable, Decoder, Erased, decoder},
    extract::{Context, Extract, Needs, ObjectName, index::IndexFn},
    handler::callable::Callable,
    store::{AnyIndex, Table},
};

/// Every attribute in the binary. The linker collects them, in no fixed order.
#[linkme::distributed_slice]
pub static REGISTRY: [fn() -> Registration];

/// Makes the empty table of an index.
type NewTable = fn() -> Arc<dyn AnyIndex>;
/// The function of the option `when`, which takes the decoded object.
type Predicate = Arc<dyn Fn(&Erased) -> bool + Send + Sync>;
/// The `map` of a `watches(..)`: from a watched object's JSON to the objects that it concerns.
type Map = dyn Fn(&[u8], &Context) -> anyhow::Result<Vec<ObjectName>> + Send + Sync;

/// One attribute on one function. A function with several attributes has a registration for each.
pub struct Registration {
    pub options: Options,
    /// Whether the function may return a status, as far as the macro can tell.
    pub returns_a_value: bool,
    /// The version of the crate that contains the function.
    pub crate_version: Option<&'static str>,
    pub(crate) attribute: Attribute,
    /// The function's name.
    pub(crate) function: &'static str,
    pub(crate) place: Place,
    pub(crate) call: Callable,
    /// The resource of the function's object, and the decoder for the first parameter's type.
    /// `None` for a function that has no object, such as an `on::startup` handler.
    pub(crate) subject: Option<(ResourceId, Decoder)>,
    /// Whether the first parameter's type names the resource. Otherwise the attribute does.
    pub(crate) is_typed: bool,
    /// Whether the first parameter is a `PartialObjectMeta`.
    pub(crate) metadata_only: bool,
    /// The function of the option `when`, which says whether the handler takes an object.
    pub(crate) when: Option<Predicate>,
    pub(crate) watches: Vec<RelatedWatch>,
    /// For `on::index`: the type that the macro names after the function, which identifies the
    /// index, and the way to make the index's table.
    pub(crate) index: Option<(TypeId, NewTable)>,
    /// What the extractors need: those of the function, and those of the functions that its options
    /// name.
    pub(crate) needs: Needs,
}

/// Where an attribute is in the user's source code. Places sort by module, file and then line,
/// which is the order in which handlers run.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The path of the module, such as `my_operator::backups`.
    pub module: &'static str,
    pub file: &'static str,
    pub line: u32,
}

/// An attribute's options, as the user gave them. The macro has checked each value against the
/// table in `operator_core::syntax::option`, and sets the field with the option's name. An option
/// that was not given is `None` or empty.
///
/// The options that depend on the user's types are in [`Registration`] instead: the resource,
/// `when` and `watches`.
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
    pub while_deleting: Option<bool>,
    pub interval: Option<Duration>,
    pub cron: Option<&'static str>,
    pub cron_field: Option<&'static str>,
    pub zone: Option<&'static str>,
    pub zone_field: Option<&'static str>,
    pub missed: Option<Missed>,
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

/// What the API server does with a request if the admission webhook fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailurePolicy {
    Fail,
    Ignore,
}

/// One `watches(..)` of a reconciler.
pub(crate) struct RelatedWatch {
    /// The type of the watched objects.
    pub(crate) cache: CacheKey,
    /// Finds the reconciler's objects that a watched object concerns. Without a `map`, a change of
    /// a watched object wakes every object of the reconciler.
    pub(crate) map: Option<Arc<Map>>,
    /// What the extractors of `map` need.
    pub(crate) needs: Needs,
}

impl Registration {
    /// A registration with no resource, no option and no extractor yet.
    pub fn new(attribute: Attribute, function: &'static str, place: Place, call: Callable) -> Self {
        Self {
            options: Options::default(),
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
            needs: Needs::default(),
        }
    }

    /// The handler's name, under which its progress is stored on objects.
    pub(crate) fn name(&self) -> &'static str {
        self.options.id.unwrap_or(self.function)
    }

    /// The path of the module that contains the function.
    pub(crate) fn module(&self) -> &'static str {
        self.place.module
    }

    /// The function's name and location, for error messages.
    pub(crate) fn describe(&self) -> String {
        let Place { file, line, .. } = self.place;
        format!("`{}` ({file}:{line})", self.function)
    }

    /// The start-up error for a mistake in the function. `problem` continues a sentence that begins
    /// with the function's name.
    pub(super) fn mistake(&self, problem: impl Display) -> Error {
        Error::Setup(format!("{} {problem}", self.describe()))
    }
}

/// A type that says which resource it is, such as `Pod` but not `DynamicObject`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say which resource it is",
    label = "not a built-in or `#[derive(CustomResource)]` type",
    note = "use the generated type (`Database`, not `DatabaseSpec`), or name the resource in the \
            attribute, like `#[on::create(\"velero.io\", \"v1\", \"backups\")]`"
)]
pub trait Typed: Decodable {
    /// Returns the resource, and notes in `needs` whether the resource is namespaced.
    fn resource(needs: &mut Needs) -> ResourceId;
    /// Whether the type is a `PartialObjectMeta`.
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

/// The `DynamicType` of a resource that is known at compile time. Only `()` implements this trait.
/// With the plain bound `DynamicType = ()`, rustc would report a mismatch of types for a
/// `DynamicObject`, and not the message of [`Typed`].
pub trait Static {
    fn value() -> Self;
}

impl Static for () {
    fn value() {}
}

/// Takes the handler's resource from the type of its first parameter.
pub fn typed<K: Typed>(registration: &mut Registration) {
    let id = K::resource(&mut registration.needs);
    registration.subject = Some((id, decoder::<K>()));
    registration.is_typed = true;
    registration.metadata_only = K::metadata_only();
}

/// Takes the handler's resource from the attribute's arguments. Objects are decoded as `K`.
pub fn named<K: Decodable>(
    registration: &mut Registration,
    group: &str,
    version: &str,
    plural: &str,
) {
    registration.subject = Some((ResourceId::new(group, version, plural), decoder::<K>()));
}

/// Sets the option `when`.
pub fn when<K: 'static>(registration: &mut Registration, predicate: fn(&K) -> bool) {
    registration.when = Some(Arc::new(move |object| object.downcast_ref().is_some_and(predicate)));
}

/// Makes the function an indexer. `F` is the type that the macro names after the function.
pub fn index<F: IndexFn>(registration: &mut Registration) {
    registration.index = Some((TypeId::of::<F>(), new_table::<F>));
}

fn new_table<F: IndexFn>() -> Arc<dyn AnyIndex> {
    Arc::new(Table::<F::Key, F::Value>::default())
}

/// Notes at start-up what one of the handler's extractors needs.
pub fn declare<E: Extract>(registration: &mut Registration) {
    E::declare(&mut registration.needs);
}

/// Builds one of the handler's extractors for a call.
pub fn extract<E: Extract>(context: &Context) -> anyhow::Result<E> {
    E::extract(context)
}

/// Returns the handler's first argument for a call.
pub fn object<K: 'static>(context: &Context) -> anyhow::Result<&K> {
    let object = context.call.decoded.downcast_ref();
    object.ok_or_else(|| anyhow::anyhow!("the object is not a {}", type_name::<K>()))
}
