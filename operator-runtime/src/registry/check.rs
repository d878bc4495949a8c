//! Rejects at start-up the handler mistakes that would otherwise fail later.

use std::{any::TypeId, collections::HashSet};

use operator_core::planner::{HandlerKind, Previous};

use super::{
    Function, Registry,
    registration::{Attribute, Options},
};
use crate::{
    Error,
    config::{Config, CrdSource},
    handler::{ObjectExtractor, States},
};

pub(super) fn handlers(functions: &[Function]) -> Result<(), Error> {
    if functions.iter().all(|function| function.registration.subject.is_none()) {
        return Err(Error::setup(
            "no handler is registered for any resource: put an attribute such as `#[on::create]` \
             on an async fn. Handlers in a library crate are linked only if the binary says `use \
             that_crate as _;`",
        ));
    }
    for (index, function) in functions.iter().enumerate() {
        functions[..index].iter().try_for_each(|earlier| pair(earlier, function))?;
        if let Some(problem) = extractors(function, functions) {
            return Err(Error::Setup(format!("{} {problem}", function.registration.describe())));
        }
    }
    let mut watched = Vec::new();
    for function in functions {
        watched.extend(function.resources());
        if !function.registration.attribute.is_webhook() {
            watched.extend(function.resource_id());
        }
    }
    for one in &watched {
        if let Some(other) =
            watched.iter().find(|other| one.to_string() == other.to_string() && one != *other)
        {
            let (first, second) = (&one.version, &other.version);
            return Err(Error::Setup(format!(
                "{one} is used as both {first} and {second}, which are the same objects; pick one \
                 version"
            )));
        }
    }
    Ok(())
}

/// A mistyped `field` would never run its handler, and a mistyped `sensitive` would hide nothing.
pub(super) fn fields(functions: &[Function], crds: &[CrdSource]) -> Result<(), Error> {
    for function @ Function { registration, .. } in functions {
        let Some(crd) = crds.iter().find(|crd| function.resource_id() == Some(&crd.id)) else {
            continue;
        };
        // A subresource such as `scale` has an object of its own.
        if registration.options.subresource.is_some() {
            continue;
        }
        for path in registration.options.field.iter().chain(registration.options.sensitive) {
            if let Some(why) = path.parse().ok().and_then(|field| crd.rules_out(&field)) {
                let handler = registration.describe();
                return Err(Error::Setup(format!("{handler} names the field {path}, but {why}")));
            }
        }
    }
    Ok(())
}

/// With no handler, nothing would ever mark an object as observed.
pub(super) fn kstatus(functions: &[Function], config: &Config) -> Result<(), Error> {
    for id in &config.kstatus {
        let mut watched = functions
            .iter()
            .filter(|function| !function.registration.attribute.is_webhook())
            .filter_map(Function::resource_id);
        if !watched.any(|handled| handled.to_string() == id.to_string()) {
            return Err(Error::Setup(format!(
                "`.kstatus()` names {id}, which has no handler; remove it, or add one"
            )));
        }
    }
    Ok(())
}

fn pair(earlier: &Function, later: &Function) -> Result<(), Error> {
    let both = format!("{} and {}", earlier.registration.describe(), later.registration.describe());
    let is_login = |function: &Function| function.registration.attribute == Attribute::Login;
    if is_login(earlier) && is_login(later) {
        return Err(Error::Setup(format!("{both} are both `on::login` handlers; keep one")));
    }
    let key = &later.handler.key;
    if earlier.handler.key == *key && earlier.resource_id() == later.resource_id() {
        return Err(Error::Setup(format!(
            "{both} are both the handler {key}; give one an `id = \"..\"`"
        )));
    }
    Ok(())
}

fn is_about_another_kind(options: &Options) -> bool {
    options.operations.contains(&"CONNECT")
        || options
            .subresource
            .is_some_and(|name| ["scale", "eviction", "binding", "token"].contains(&name))
}

/// Whether this kind of handler can supply the extractor.
fn suits(extractor: ObjectExtractor, Function { registration, .. }: &Function) -> bool {
    use ObjectExtractor::{Diff, Edit, Old, Review};
    match registration.attribute {
        Attribute::Validate => matches!(extractor, Review | Diff | Old),
        Attribute::Mutate => matches!(extractor, Review | Diff | Old | Edit),
        Attribute::Index | Attribute::Convert => false,
        _ => registration.subject.is_some() && extractor != Review,
    }
}

/// Says what is wrong with the extractors that `function` takes.
fn extractors(function: &Function, all: &[Function]) -> Option<String> {
    let Function { registration, handler, .. } = function;
    let needs = &registration.needs;
    let reads_watches = !needs.caches.is_empty() || !needs.indexes.is_empty();
    let runs_before_watches = matches!(
        registration.attribute,
        Attribute::Startup | Attribute::Login | Attribute::Index | Attribute::Convert
    );
    let is_indexed = |id: &TypeId| {
        all.iter().any(|other| other.registration.index.is_some_and(|(own, _)| own == *id))
    };
    let mut twins = all.iter().filter(|other| other.handler.name == handler.name);
    let own_type = registration.subject.as_ref().map(|(_, decoder)| decoder.id);
    let in_a_map =
        registration.watches.iter().find_map(|watch| watch.needs.bound_to_object.first());
    let unsuited = needs.bound_to_object.iter().find(|extractor| !suits(**extractor, function));

    let has_reconciler = |id: &&_| {
        all.iter().any(|other| {
            matches!(other.handler.kind, HandlerKind::Reconcile) && other.resource_id() == Some(*id)
        })
    };

    if let Some(id) = needs.woken.iter().find(|id| !has_reconciler(id)) {
        Some(format!("takes a `Wake` of {id}, which has no `on::reconcile` to wake; add one"))
    } else if !needs.woken.is_empty() && registration.attribute == Attribute::Login {
        Some("takes `Wake`, but runs before there is any object; use `on::source`".into())
    } else if let Some(extractor) = in_a_map {
        Some(format!(
            "has a `map` that takes `{extractor:?}`; a map can take `State`, `Cache` and `Index`"
        ))
    } else if let Some(extractor) = unsuited {
        Some(format!(
            "takes `{extractor:?}`, which `on::{}` does not have; remove it",
            handler.kind.word()
        ))
    } else if reads_watches && runs_before_watches {
        let why = "takes a `Cache` or an `Index`, but runs before those are filled; read through \
                   `Client` instead";
        Some(why.into())
    } else if registration.watches.iter().any(|watch| !watch.needs.references.is_empty()) {
        Some("has a `map` that takes `Refs`; a map can take `State`, `Cache` and `Index`".into())
    } else if !needs.references.is_empty() && runs_before_watches {
        Some("takes `Refs`, but runs before the watches; read through `Client` instead".into())
    } else if (needs.client || needs.events) && registration.attribute == Attribute::Login {
        let why = "takes `Client` or `Events`, which need the credentials that it is to supply; \
                   remove that";
        Some(why.into())
    } else if registration.is_typed && is_about_another_kind(&registration.options) {
        Some(
            "is asked about another kind of object, such as a `Scale`; name the resource in the \
             attribute, and take that kind or a `DynamicObject`"
                .into(),
        )
    } else if needs.steps && !handler.kind.is_recorded() {
        Some(
            "takes `Steps`, but keeps no record; use `on::create`, `update`, `field` or `delete`"
                .into(),
        )
    } else if needs.previous != Previous::Nothing
        && !registration.attribute.is_admission()
        && !twins.any(|twin| {
            twin.handler.kind.needs_intent() || matches!(twin.handler.kind, HandlerKind::Create)
        })
    {
        Some(
            "takes `Diff` or `Old`, but has no previous state; use `on::update` or `on::field`"
                .into(),
        )
    } else if let Some((_, other)) = needs.own_types.iter().find(|(id, _)| Some(*id) != own_type) {
        Some(format!("takes an `Old` or a `Live` of `{other}`; use the first parameter's type"))
    } else {
        let (_, name) = needs.indexes.iter().find(|(id, _)| !is_indexed(id))?;
        Some(format!(
            "takes `Index<{name}>`, but `{name}` is not in the selected modules; add its module"
        ))
    }
}

impl Registry {
    /// Every `State` must be given, or come from an `on::startup` handler that runs earlier.
    pub(crate) fn check_states(&self, given: &States) -> Result<(), Error> {
        let mut known: HashSet<TypeId> = given.types().collect();
        let check = |function: &Function, known: &HashSet<TypeId>| {
            let states = &function.registration.needs.states;
            let Some((_, name)) = states.iter().find(|(id, _)| !known.contains(id)) else {
                return Ok(());
            };
            Err(Error::Setup(format!(
                "{} takes `State<{name}>`, and there is none; add `.state(..)` with a `{name}` to \
                 the operator, or return one from an earlier `on::startup` handler",
                function.registration.describe()
            )))
        };
        self.process_handlers(Attribute::Login).try_for_each(|login| check(login, &known))?;
        for startup in self.process_handlers(Attribute::Startup) {
            check(startup, &known)?;
            if let Some((id, name)) = &startup.registration.call.provides
                && !known.insert(*id)
            {
                return Err(Error::Setup(format!(
                    "{} returns a second `State<{name}>`; wrap one in a type of its own",
                    startup.registration.describe()
                )));
            }
        }
        self.functions().try_for_each(|function| check(function, &known))
    }
}
