//! Reads a set's pods and claims, from memory where that is complete, and else from the server.
//!
//! The operator watches only the pods and claims that have its label `member-of`. A label in the pod
//! template would restart the pods of an existing set, so each pod and claim gets the label here, when
//! it is first read. Until then it is missing from memory, which is what leads to that read.

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use operator_core::{
    client::{Pages, Selection, Verb},
    failure::Cause,
    object::Object,
    resource::ResourceId,
    workloads::members::{self, Observed, ordinal_of, spec_of, volumes},
};
use serde_json::{Value, json};

use super::cluster::InCluster;
use crate::{
    cluster::{Resource, View},
    handler::undeclared,
    object_name::ObjectName,
    plan_mode, store,
};

impl InCluster {
    pub(super) fn watch_of<K: kube::Resource<DynamicType = ()>>(&self) -> Result<&Resource> {
        let watch = self.sets.cluster.view(&ResourceId::of::<K>(), View::Members);
        watch.ok_or_else(|| undeclared("Members"))
    }

    /// `None` if this parent has no set of that name.
    pub(super) async fn observe_named(&self, name: &str) -> Result<Option<Observed>> {
        match self.sets.remembered(&self.sets.locate(ObjectName::new(name))?) {
            Some(set) => self.observe(set.object).await.map(Some),
            None => Ok(None),
        }
    }

    pub(super) async fn observe(&self, set: Object) -> Result<Observed> {
        let pods = match self.remembered_pods(&set)? {
            Some(pods) => pods,
            None => self.members_on_server(&set).await?,
        };
        self.with_claims(set, pods).await
    }

    /// The set and its pods as the server has them. `None` if the set's spec has changed.
    pub(super) async fn observe_on_server(&self, known: &Object) -> Result<Option<Observed>> {
        let read = self.sets.read_again(known).await.context("cannot read the StatefulSet")?;
        let Some(set) = read.map(|live| live.object) else { return Ok(None) };
        if set.generation() != known.generation() {
            return Ok(None);
        }
        let pods = self.members_on_server(&set).await?;
        self.with_claims(set, pods).await.map(Some)
    }

    /// `None` unless memory has a pod for each ordinal, and as many pods as the set counts.
    fn remembered_pods(&self, set: &Object) -> Result<Option<Vec<Object>>> {
        let watch = self.watch_of::<Pod>()?;
        let ordinals = members::ordinals(spec_of(set));
        let mut pods = Vec::new();
        // A pod above the set's ordinals is one that has yet to go.
        for ordinal in ordinals.start.. {
            let pod = remembered(watch, set, &members::pod_name(set.name(), ordinal));
            match pod {
                Some(pod) if ordinal_of(set, &pod).is_some() => pods.push(pod),
                _ if ordinal < ordinals.end => return Ok(None),
                _ => break,
            }
        }
        let counted = set.part("status").and_then(|status| status["replicas"].as_u64());
        Ok((counted.unwrap_or(0) <= pods.len() as u64).then_some(pods))
    }

    async fn members_on_server(&self, set: &Object) -> Result<Vec<Object>> {
        let mut pods = self.selected_pods(set.namespace(), spec_of(set)).await?;
        pods.retain(|pod| ordinal_of(set, pod).is_some());
        pods.sort_by_key(|pod| ordinal_of(set, pod));
        for pod in &pods {
            self.label(self.watch_of::<Pod>()?, pod, set).await;
        }
        Ok(pods)
    }

    /// The pods that the selector in a set's `spec` matches, whoever's they are.
    pub(super) async fn selected_pods(
        &self,
        namespace: Option<&str>,
        spec: &Value,
    ) -> Result<Vec<Object>> {
        // The server refuses a set with such a selector, and says why.
        let Some(labels) = members::selector(spec) else { return Ok(Vec::new()) };
        let watch = self.watch_of::<Pod>()?;
        let selection = Selection { labels, ..Selection::default() };
        let mut pages = Pages::new(watch.id.collection_path(namespace), selection);
        let mut pods = Vec::new();
        while let Some(page) =
            pages.fetch(&self.sets.cluster.api).await.context("cannot list the pods")?
        {
            pods.extend(pages.read(&page)?.iter().map(|raw| Object::parse(&watch.compact(raw))));
        }
        Ok(pods)
    }

    async fn with_claims(&self, set: Object, pods: Vec<Object>) -> Result<Observed> {
        let watch = self.watch_of::<PersistentVolumeClaim>()?;
        let mut claims = Vec::new();
        for name in pods.iter().flat_map(|pod| volumes::claim_names(&set, pod)) {
            if let Some(claim) = remembered(watch, &set, &name) {
                claims.push(claim);
                continue;
            }
            let path = watch.id.object_path(set.namespace(), &name);
            let read = self.sets.cluster.api.get_optional(&path).await;
            if let Some(claim) = read.with_context(|| format!("cannot read the claim {name}"))? {
                let claim = Object::from(claim);
                self.label(watch, &claim, &set).await;
                claims.push(claim);
            }
        }
        Ok(Observed { set, pods, claims })
    }

    /// A refusal holds nothing up. The object is then read from the server at each run, and its changes
    /// wake nobody.
    async fn label(&self, watch: &Resource, object: &Object, set: &Object) {
        let key = self.sets.cluster.name.member_label();
        if object.label(&key) == Some(set.name()) || plan_mode::is_on() {
            return;
        }
        let patch = json!({"metadata": {"uid": object.uid(), "labels": {&key: set.name()}}});
        let path = watch.id.object_path(object.namespace(), object.name());
        if let Err(failure) = self.sets.send(Verb::AMEND, &path, &patch).await
            && !matches!(failure.cause(), Cause::Gone | Cause::Conflict)
        {
            let message = format!(
                "cannot give the label {key} to the {} of StatefulSet {}, so their changes are \
                 noticed late: {failure}",
                watch.id,
                set.name()
            );
            self.sets.warn_once("MemberNotLabelled", &message);
        }
    }
}

fn remembered(watch: &Resource, set: &Object, name: &str) -> Option<Object> {
    let stored = watch.store.get(&store::key(set.namespace(), name))?.present()?;
    Some(Object::shared(&stored.json.text()))
}
