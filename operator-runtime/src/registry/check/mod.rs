//! Refuses at start-up the mistakes in handlers that a macro cannot see, because it sees only one
//! function and no types. Each of these mistakes would otherwise show only later, in a cluster.

mod extractors;
mod states;
pub(super) mod subresources;

use operator_core::{resource::ResourceId, syntax::path::FieldPath};

use super::{Function, registration::Attribute};
use crate::{
    Error,
    config::{Config, CrdSource, is_same_in_any_version},
};

/// Checks all handlers, and returns the first mistake. Whether each `State<T>` parameter has a
/// value is checked separately, by `Registry::check_states`, because only a command that runs
/// handlers needs those values.
pub(super) fn handlers(functions: &[Function], config: &Config) -> Result<(), Error> {
    check_some_resource_is_handled(functions)?;
    for (position, function) in functions.iter().enumerate() {
        for earlier in &functions[..position] {
            check_no_clash(earlier, function)?;
        }
        extractors::check(function, functions)
            .map_err(|problem| function.registration.mistake(problem))?;
    }
    check_one_version_each(functions)?;
    for function in functions {
        check_fields(function, &config.crds)?;
        subresources::check(function, functions, &config.crds)
            .map_err(|problem| function.registration.mistake(problem))?;
    }
    for id in &config.kstatus {
        check_kstatus_has_a_handler(id, functions)?;
    }
    Ok(())
}

fn check_some_resource_is_handled(functions: &[Function]) -> Result<(), Error> {
    if functions.iter().any(|function| function.resource_id().is_some()) {
        return Ok(());
    }
    Err(Error::setup(
        "no handler is registered for any resource: put an attribute such as `#[on::create]` on \
         an async fn. Handlers in a library crate are linked only if the binary says `use \
         that_crate as _;`",
    ))
}

/// Refuses two login handlers, and two handlers that would store their progress under one key.
fn check_no_clash(earlier: &Function, later: &Function) -> Result<(), Error> {
    let key = &later.handler.key;
    let problem = if earlier.registration.attribute == Attribute::Login
        && later.registration.attribute == Attribute::Login
    {
        "are both `on::login` handlers; keep one".to_owned()
    } else if earlier.handler.key == *key && earlier.resource_id() == later.resource_id() {
        format!("are both the handler {key}; give one an `id = \"..\"`")
    } else {
        return Ok(());
    };
    let earlier = earlier.registration.describe();
    let later = later.registration.describe();
    Err(Error::Setup(format!("{earlier} and {later} {problem}")))
}

/// Refuses to watch a resource in two versions. Both watches would deliver the same objects.
fn check_one_version_each(functions: &[Function]) -> Result<(), Error> {
    let mut watched = Vec::new();
    for function in functions {
        watched.extend(function.related_resources());
        watched.extend(function.watched_resource());
    }
    for one in &watched {
        for other in &watched {
            if is_same_in_any_version(one, other) && one.version != other.version {
                return Err(Error::Setup(format!(
                    "{one} is used as both {} and {}, which are the same objects; pick one version",
                    one.version, other.version
                )));
            }
        }
    }
    Ok(())
}

/// Refuses a path that the operator's own CRD cannot have. A handler with a misspelt `field` would
/// never run, and a misspelt `sensitive` would hide nothing.
fn check_fields(function: &Function, crds: &[CrdSource]) -> Result<(), Error> {
    let Some(crd) = crds.iter().find(|crd| function.resource_id() == Some(&crd.id)) else {
        return Ok(());
    };
    let options = &function.registration.options;
    // The fields of a webhook for a subresource may belong to another kind, such as `Scale`.
    if options.subresource.is_some() {
        return Ok(());
    }
    for written in options.field.iter().chain(options.sensitive) {
        let path = written.parse().map_err(Error::setup)?;
        if let Some(why) = crd.rules_out(&path) {
            let problem = format!("names the field {written}, but {why}");
            return Err(function.registration.mistake(problem));
        }
    }
    check_aliases(function, crd, "field", &function.handler.filter.fields)?;
    check_aliases(function, crd, "sensitive", &function.sensitive)
}

/// Refuses the `paths` of an option if they name a field that has a `#[serde(alias)]` by only one
/// of its names. An object that uses the other name would get past a webhook, or have its secret
/// value recorded.
fn check_aliases(
    function: &Function,
    crd: &CrdSource,
    option: &str,
    paths: &[FieldPath],
) -> Result<(), Error> {
    for path in paths {
        for other in crd.other_names(path) {
            if !paths.iter().any(|listed| listed.contains(&other)) {
                return Err(function.registration.mistake(format!(
                    "names the field {path}, which an object can also have as {other}; list both, \
                     as in `{option} = [\"{path}\", \"{other}\"]`"
                )));
            }
        }
    }
    Ok(())
}

/// Refuses `.kstatus()` for a resource with no handler other than webhooks. Nothing would ever set
/// `observedGeneration` on its objects.
fn check_kstatus_has_a_handler(id: &ResourceId, functions: &[Function]) -> Result<(), Error> {
    let mut handled = functions.iter().filter_map(Function::watched_resource);
    if handled.any(|handled| is_same_in_any_version(handled, id)) {
        return Ok(());
    }
    Err(Error::Setup(format!(
        "`.kstatus()` names {id}, which has no handler; remove it, or add one"
    )))
}
