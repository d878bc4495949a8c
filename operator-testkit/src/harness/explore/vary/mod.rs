//! Tests the fields of a CRD with no scenario: edits each field, and compares the end with that of a
//! new object that has the same spec.
//!
//! - The *subject* is the object in the test's YAML whose fields are edited.
//! - An *edit* creates the subject with one value of one field, and gives it one or two more.
//! - A *new object* is a run that creates the subject with some spec, and edits nothing.
//! - A run is in *trouble* if, once it has come to rest, a handler waits or fails, or a workload is
//!   not ready. That is how an operator refuses a value.
//!
//! `schema.rs` finds the fields and makes up values, `edit.rs` lists the edits, `play.rs` makes one
//! run, and `variation.rs` makes and judges them all. The runs, their comparison and the report are
//! those of `explore`.

mod edit;
mod play;
mod schema;
mod variation;

use operator_runtime::{__private::Observer, Operator};
use serde::Serialize;
use serde_json::Value;

use self::{play::Subject, variation::Variation};
use super::run::{LastRestart, Setup};
use crate::{Error, HarnessBuilder, error::Doing, harness::manifest};

impl HarnessBuilder {
    /// For [`vary`](Self::vary): the values to try for a field, such as `spec.version`, in place of
    /// made-up ones. Give at least two, and a bad one to see whether it can be taken back.
    pub fn values(
        mut self,
        path: impl Into<String>,
        values: impl IntoIterator<Item = impl Serialize>,
    ) -> Self {
        let values = values
            .into_iter()
            .map(|value| serde_json::to_value(value).map_err(|it| it.to_string()));
        self.checks.values.push((path.into(), values.collect()));
        self
    }

    /// Tests the fields of a CRD, with no scenario. `yaml` has one object of a CRD of the operator,
    /// and whatever that object needs. In it, the value `$(TEST_NAMESPACE)` stands for the namespace of
    /// each run. `vary` implies [`run_workloads`](Self::run_workloads).
    ///
    /// It sets, changes and unsets each field of the object's spec, with values from the schema or
    /// from [`values`](Self::values). Each edit must end like a new object with the same spec, also
    /// if the operator sees two edits as one. Each field must change something, and a value that
    /// fails must be possible to take back.
    ///
    /// ```no_run
    /// # use operator_runtime::prelude::*;
    /// # use operator_testkit::Harness;
    /// # async fn test(operator: fn() -> Operator, yaml: &str) -> Result<()> {
    /// Harness::builder().values("spec.version", ["17.5", "17.6"]).vary(operator, yaml).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// For the shortest edit that goes wrong: what is wrong, and how to replay it. Also if the object
    /// as it is given fails, or if no field could be tried.
    pub async fn vary(
        self,
        operator: impl Fn() -> Operator + Send + Sync + 'static,
        yaml: &str,
    ) -> Result<(), Error> {
        let builder = self.run_workloads();
        let crds = Observer::crds(&operator()).doing("make the CRDs")?;
        let mut others = manifest::objects(yaml)?;
        let subjects = others.iter().enumerate();
        let mut subjects =
            subjects.filter_map(|(index, it)| Some((index, spec_schema(it, &crds)?)));
        let Some((index, schema)) = subjects.next_back() else {
            let why =
                "`vary` needs an object of a CRD that has a spec and is given to `Operator::crd`";
            return Err(Error::Other(why.into()));
        };
        let subject = Subject { object: others.remove(index), others };
        let fields = schema::fields(schema, &subject.object["spec"], &builder.checks.values)?;
        let setup = Setup::new(&builder, operator, LastRestart::Skip)?;
        let result = Box::pin(Variation::run(&setup, &subject, &fields)).await;
        setup.with_unused_ignores(result)
    }
}

/// The schema of the spec of `object`, if it is of one of `crds`.
fn spec_schema<'a>(object: &Value, crds: &'a [Value]) -> Option<&'a Value> {
    let (group, version) = object["apiVersion"].as_str()?.split_once('/')?;
    let mut specs = crds.iter().map(|crd| &crd["spec"]);
    let crd = specs.find(|crd| crd["group"] == group && crd["names"]["kind"] == object["kind"])?;
    let version = crd["versions"].as_array()?.iter().find(|it| it["name"] == version)?;
    version["schema"]["openAPIV3Schema"]["properties"].get("spec")
}
