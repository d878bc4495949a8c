//! Checks that a function takes only the extractors that its attribute can supply.
//!
//! Every extractor compiles under every attribute. But an `on::startup` handler has no object for
//! `Edit`, and runs before any `Cache` is filled. Each check here returns the rest of a sentence
//! that begins with the function's name.

use operator_core::planner::{HandlerKind, Previous};

use crate::{
    handler::ObjectExtractor,
    registry::{Function, registration::Attribute},
};

/// The subresources whose admission requests carry another kind of object than their parent.
const SUBRESOURCES_OF_ANOTHER_KIND: [&str; 4] = ["scale", "eviction", "binding", "token"];

/// Says what is wrong with the parameters of `function`, which is one of `all`.
pub(super) fn check(function: &Function, all: &[Function]) -> Result<(), String> {
    check_wake(function, all)?;
    check_maps(function)?;
    check_object_extractors(function)?;
    check_watches_have_started(function)?;
    check_client_exists(function)?;
    check_kind_of_request(function)?;
    check_steps(function)?;
    check_previous_state(function, all)?;
    check_types_match_the_object(function)?;
    check_indexes_exist(function, all)
}

/// `Wake<K>` runs the reconcilers of `K`, so there must be a reconciler.
fn check_wake(function: &Function, all: &[Function]) -> Result<(), String> {
    let woken = &function.registration.needs.woken;
    for id in woken {
        let has_reconciler = all.iter().any(|other| {
            other.registration.attribute == Attribute::Reconcile && other.resource_id() == Some(id)
        });
        if !has_reconciler {
            return Err(format!(
                "takes a `Wake` of {id}, which has no `on::reconcile` to wake; add one"
            ));
        }
    }
    if !woken.is_empty() && function.registration.attribute == Attribute::Login {
        return Err("takes `Wake`, but runs before there is any object; use `on::source`".into());
    }
    Ok(())
}

/// The `map` of a `watches(..)` is called to find which of the reconciler's objects to wake. It is
/// not called for one of those objects, so it cannot take an extractor that needs one, such as
/// `Edit` or `Refs`.
fn check_maps(function: &Function) -> Result<(), String> {
    let advice = "a map can take `State`, `Cache` and `Index`";
    for watch in &function.registration.watches {
        if let Some(extractor) = watch.needs.bound_to_object.first() {
            return Err(format!("has a `map` that takes `{extractor:?}`; {advice}"));
        }
        if !watch.needs.references.is_empty() {
            return Err(format!("has a `map` that takes `Refs`; {advice}"));
        }
    }
    Ok(())
}

/// Checks the extractors that are about the function's object, such as `Edit` and `Diff`.
fn check_object_extractors(function: &Function) -> Result<(), String> {
    let attribute = function.registration.attribute;
    for extractor in &function.registration.needs.bound_to_object {
        if !supplies(attribute, *extractor) {
            return Err(format!(
                "takes `{extractor:?}`, which `{attribute}` does not have; remove it"
            ));
        }
    }
    Ok(())
}

/// Whether a function with this attribute can take this extractor.
fn supplies(attribute: Attribute, extractor: ObjectExtractor) -> bool {
    use ObjectExtractor::{Diff, Edit, Old, Review};
    match attribute {
        Attribute::Validate => matches!(extractor, Review | Diff | Old),
        Attribute::Mutate => matches!(extractor, Review | Diff | Old | Edit),
        Attribute::Index | Attribute::Convert => false,
        _ => attribute.is_for_objects() && extractor != Review,
    }
}

/// `Cache`, `Index` and `Refs` rely on watches. Startup and login handlers run before the watches
/// start. An `on::index` function runs while its watch is being filled. So may an `on::convert`
/// function, which the API server calls to answer the watch's list.
fn check_watches_have_started(function: &Function) -> Result<(), String> {
    let runs_before_watches = matches!(
        function.registration.attribute,
        Attribute::Startup | Attribute::Login | Attribute::Index | Attribute::Convert
    );
    if !runs_before_watches {
        return Ok(());
    }
    let needs = &function.registration.needs;
    let advice = "read through `Client` instead";
    if !needs.caches.is_empty() || !needs.indexes.is_empty() {
        return Err(format!(
            "takes a `Cache` or an `Index`, but runs before those are filled; {advice}"
        ));
    }
    if !needs.references.is_empty() {
        return Err(format!("takes `Refs`, but runs before the watches; {advice}"));
    }
    Ok(())
}

/// Refuses `Client` and `Events` in a login handler, which runs before there is a client.
fn check_client_exists(function: &Function) -> Result<(), String> {
    let needs = &function.registration.needs;
    if function.registration.attribute == Attribute::Login && (needs.client || needs.events) {
        let problem = "takes `Client` or `Events`, which need the credentials that it is to \
                       supply; remove that";
        return Err(problem.into());
    }
    Ok(())
}

/// A webhook for `deployments/scale` is sent a `Scale`, and a webhook for `CONNECT` is sent options
/// such as `PodExecOptions`. Neither would decode as the resource's own type.
fn check_kind_of_request(function: &Function) -> Result<(), String> {
    let options = &function.registration.options;
    let is_sent_another_kind = options.operations.contains(&"CONNECT")
        || options.subresource.is_some_and(|name| SUBRESOURCES_OF_ANOTHER_KIND.contains(&name));
    if is_sent_another_kind && function.registration.is_typed {
        let problem = "is asked about another kind of object, such as a `Scale`; name the \
                       resource in the attribute, and take that kind or a `DynamicObject`";
        return Err(problem.into());
    }
    Ok(())
}

/// Refuses `Steps` in a handler whose progress is not stored on the object, such as a reconciler.
/// The finished steps are stored with that progress.
fn check_steps(function: &Function) -> Result<(), String> {
    if function.registration.needs.steps && !function.handler.kind.is_recorded() {
        let problem =
            "takes `Steps`, but keeps no record; use `on::create`, `update`, `field` or `delete`";
        return Err(problem.into());
    }
    Ok(())
}

/// Refuses `Diff` and `Old` in a function that has no previous state to compare with. Only create,
/// update, field and admission handlers may take them. A function with several attributes may take
/// them if one of its attributes is `on::create`, `on::update` or `on::field`.
fn check_previous_state(function: &Function, all: &[Function]) -> Result<(), String> {
    let registration = &function.registration;
    if registration.needs.previous == Previous::Nothing || registration.attribute.is_admission() {
        return Ok(());
    }
    for stacked in all.iter().filter(|other| other.handler.name == function.handler.name) {
        if let HandlerKind::Create | HandlerKind::Update | HandlerKind::Field = stacked.handler.kind
        {
            return Ok(());
        }
    }
    Err("takes `Diff` or `Old`, but has no previous state; use `on::update` or `on::field`".into())
}

/// The `K` of `Old<K>` and `Live<K>` must be the first parameter's type.
fn check_types_match_the_object(function: &Function) -> Result<(), String> {
    for (type_id, type_name) in &function.registration.needs.own_types {
        if function.object_type() != Some(*type_id) {
            return Err(format!(
                "takes an `Old` or a `Live` of `{type_name}`; use the first parameter's type"
            ));
        }
    }
    Ok(())
}

/// Refuses an `Index<f>` that nothing would fill. That parameter compiles even if
/// `Operator::module` leaves out the module of `f`.
fn check_indexes_exist(function: &Function, all: &[Function]) -> Result<(), String> {
    for (index_type, name) in &function.registration.needs.indexes {
        if !all.iter().any(|other| other.index_type() == Some(*index_type)) {
            return Err(format!(
                "takes `Index<{name}>`, but `{name}` is not in the selected modules; add its module"
            ));
        }
    }
    Ok(())
}
