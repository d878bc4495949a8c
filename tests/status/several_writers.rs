//! Several handlers and controllers write the same members of one status. None of them may lose
//! what another has said.

use std::collections::BTreeMap;

use operator_tests::*;

use super::unstored::refuse_status;

/// What the spec tells `handler` to say. It is JSON in a string, so that a patch replaces it whole.
fn script(spec: &Value, handler: &str) -> Value {
    serde_json::from_str(spec[handler].as_str().unwrap_or("{}")).unwrap()
}

/// Declares handlers that follow their scripts, for the resource that the module's `PLURAL` names.
macro_rules! handlers {
    () => {
        #[on::create("test.example.com", "v1", PLURAL)]
        async fn provision(object: &DynamicObject) -> Result<Value> {
            let result = script(&object.data["spec"], "create");
            ensure!(result != "wait", Waiting::new("for the provider"));
            Ok(result)
        }

        #[on::update("test.example.com", "v1", PLURAL, field = "spec.update", condition = "Ready")]
        async fn change(object: &DynamicObject) -> Value {
            script(&object.data["spec"], "update")
        }

        #[on::reconcile("test.example.com", "v1", PLURAL)]
        async fn serve(object: &DynamicObject) -> Value {
            script(&object.data["spec"], "reconcile")
        }
    };
}

/// The object `w`, and the operator that handles it.
struct Scene {
    harness: Harness,
    objects: Objects,
    running: Option<RunningOperator>,
}

impl Scene {
    async fn new(harness: Harness) -> Self {
        let running = harness.start_operator().await;
        Self::of(harness, "Widget", running).await
    }

    /// `schema` has the members of the status that are not free-form.
    async fn with_schema(harness: Harness, kind: &str, schema: Value) -> Self {
        let status = json!({"properties": schema});
        let version = json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
        harness.install(crd(kind, json!({}), version)).await;
        let running = harness.start_operator().await;
        Self::of(harness, kind, running).await
    }

    /// Creates the object. Its create handler waits until it gets another script.
    async fn of(harness: Harness, kind: &str, running: RunningOperator) -> Self {
        let objects = harness.at(&WIDGETS.replace("widget", &kind.to_lowercase()));
        let object = json!({
            "apiVersion": "test.example.com/v1",
            "kind": kind,
            "metadata": {"name": "w"},
            "spec": {"create": "\"wait\""},
        });
        objects.create(object).await.unwrap();
        harness.settle().await.unwrap();
        Self { harness, objects, running: Some(running) }
    }

    /// Gives handlers new scripts, and returns the status once they have run.
    async fn say(&self, scripts: Value) -> Value {
        self.give(scripts).await;
        self.status().await
    }

    async fn give(&self, scripts: Value) {
        let scripts = scripts.as_object().unwrap().iter();
        let spec: Value = scripts.map(|(handler, script)| (handler, script.to_string())).collect();
        self.objects.patch("w", json!({"spec": spec})).await.unwrap();
    }

    async fn status(&self) -> Value {
        if self.running.is_some() {
            self.harness.settle().await.unwrap();
            // That is long enough for a waiting handler's next attempt, and for a tick.
            self.harness.advance(Duration::from_secs(3600)).await.unwrap();
            self.harness.settle().await.unwrap();
        }
        self.objects.get("w").await.unwrap().unwrap()["status"].take()
    }

    async fn stop(&mut self) {
        self.running.take().unwrap().stop().await.unwrap();
    }

    async fn start(&mut self) {
        self.running = Some(self.harness.start_operator().await);
    }

    async fn write_as_another_controller(&self, status: Value) {
        self.objects.patch("w/status?fieldManager=other", json!({"status": status})).await.unwrap();
    }
}

mod required_member {
    use super::*;

    const PLURAL: &str = "nics";
    handlers!();

    #[tokio::test]
    async fn an_omitted_struct_stays_whole_if_part_of_it_is_anothers() {
        let text = json!({"type": "string"});
        let properties = json!({"id": text, "ip": text});
        let net = json!({"type": "object", "required": ["id", "ip"], "properties": properties});
        let scene = Scene::with_schema(harness!(), "Nic", json!({"net": net})).await;
        scene.say(json!({"create": {"net": {"id": "i-1", "ip": "1"}}})).await;
        scene.say(json!({"reconcile": {"net": {"id": "i-1", "ip": "2"}}})).await;
        let status = scene.say(json!({"reconcile": {"size": 1}})).await;
        assert_eq!(status["net"], json!({"id": "i-1", "ip": "2"}));
        assert_eq!(status["size"], 1);
    }
}

mod typed {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "test.example.com", version = "v1", kind = "Guest", namespaced)]
    #[kube(status = "GuestStatus")]
    struct GuestSpec {
        create: Option<String>,
        reconcile: Option<String>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct GuestStatus {
        vm: Option<Vm>,
        ports: Option<BTreeMap<String, u16>>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct Vm {
        id: String,
        ip: String,
    }

    #[on::create]
    async fn provision(guest: &Guest) -> Result<GuestStatus> {
        let result = script(&json!(guest.spec), "create");
        ensure!(result != "wait", Waiting::new("for the provider"));
        Ok(serde_json::from_value(result)?)
    }

    #[on::reconcile]
    async fn serve(guest: &Guest) -> Result<GuestStatus> {
        Ok(serde_json::from_value(script(&json!(guest.spec), "reconcile"))?)
    }

    #[on::delete]
    async fn deprovision(guest: &Guest, journal: Journal) {
        let vm = guest.status.as_ref().and_then(|status| status.vm.as_ref());
        journal.note(format!("delete {}", vm.map_or("nothing", |vm| &vm.id)));
    }

    #[tokio::test]
    async fn a_shared_struct_keeps_the_id_and_a_shared_map_loses_the_reconcilers_keys() {
        let harness = harness!();
        let running = harness.run(harness.operator().crd::<Guest>().install_crds()).await;
        let scene = Scene::of(harness, "Guest", running).await;
        scene.say(json!({"create": {"vm": {"id": "i-1", "ip": "1"}, "ports": {"ssh": 22}}})).await;
        let result = json!({"vm": {"id": "i-1", "ip": "2"}, "ports": {"http": 80}});
        scene.say(json!({"reconcile": result})).await;
        scene.write_as_another_controller(json!({"ports": {"dns": 53}})).await;
        let status = scene.say(json!({"reconcile": {}})).await;
        assert_eq!(status["ports"], json!({"ssh": 22, "dns": 53}));

        scene.objects.delete("w").await.unwrap();
        scene.objects.until_gone("w").await.unwrap();
        assert_eq!(scene.harness.journal().lines(), ["delete i-1"]);
    }
}

mod conditions {
    use super::*;

    const PLURAL: &str = "widgets";
    handlers!();

    fn provisioned(reason: &str) -> Value {
        json!({"conditions": [{"type": "Provisioned", "status": "True", "reason": reason}]})
    }

    fn reason_in(status: Value) -> Value {
        condition(&json!({"status": status}), "Provisioned")["reason"].clone()
    }

    #[tokio::test]
    async fn one_that_create_has_set_since_stays() {
        let scene = Scene::new(harness!()).await;
        scene.say(json!({"reconcile": provisioned("Guessed")})).await;
        scene.say(json!({"create": provisioned("Guessed")})).await;
        assert_eq!(reason_in(scene.say(json!({"reconcile": {}})).await), "Guessed");
    }

    #[tokio::test]
    async fn one_that_an_update_sets_as_the_reconciler_omits_it_stays() {
        let scene = Scene::new(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": provisioned("Guessed")})).await;
        let status = scene.say(json!({"update": provisioned("Checked"), "reconcile": {}})).await;
        assert_eq!(reason_in(status), "Checked");
    }

    #[tokio::test]
    async fn one_that_another_controller_has_set_since_stays() {
        let mut scene = Scene::new(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": provisioned("Ours")})).await;
        scene.stop().await;
        scene.write_as_another_controller(provisioned("Theirs")).await;
        scene.say(json!({"reconcile": {}})).await;
        scene.start().await;
        assert_eq!(reason_in(scene.status().await), "Theirs");
    }

    #[tokio::test]
    async fn one_whose_newer_value_was_never_written_still_goes() {
        let mut scene = Scene::new(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": provisioned("Old")})).await;
        let refusal = scene.harness.inject_checked(refuse_status(503));
        scene.give(json!({"reconcile": provisioned("New")})).await;
        let has_both =
            |object: &Value| record(object)["conditions"]["serve"]["Provisioned"][1].is_string();
        scene.objects.until("w", has_both).await.unwrap();
        refusal.until_fired().await;
        scene.running = None;
        scene.say(json!({"reconcile": {}})).await;
        drop(refusal);
        scene.start().await;
        assert_eq!(reason_in(scene.status().await), Value::Null);
    }
}

mod repeated {
    use super::*;

    const PLURAL: &str = "widgets";
    handlers!();

    #[on::timer("test.example.com", "v1", PLURAL, interval = "10m")]
    async fn probe(object: &DynamicObject) -> Value {
        script(&object.data["spec"], "timer")
    }

    /// It never returns, so only what `commit` has stored outlasts the process.
    #[on::update("test.example.com", "v1", PLURAL, field = "spec.commit")]
    async fn request(object: &DynamicObject, edit: Edit, journal: Journal) -> Result<()> {
        if !journal.is_set("restarted") {
            edit.status(script(&object.data["spec"], "commit")).commit().await?;
            journal.note("committed");
            journal.until_set("never").await;
        }
        Ok(())
    }

    #[tokio::test]
    async fn an_id_that_create_returns_stays_through_a_restart() {
        let mut scene = Scene::new(harness!()).await;
        let status = scene.say(json!({"reconcile": {"id": "i-1", "phase": "New"}})).await;
        assert_eq!(status["id"], "i-1");
        scene.say(json!({"create": {"id": "i-1"}})).await;
        scene.stop().await;
        scene.start().await;
        let status = scene.say(json!({"reconcile": {}})).await;
        assert_eq!(status["id"], "i-1");
        assert_eq!(status["phase"], Value::Null);
    }

    #[tokio::test]
    async fn a_committed_id_stays_through_a_crash() {
        let mut scene = Scene::new(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": {"id": "i-1"}})).await;
        scene.give(json!({"commit": {"id": "i-1"}})).await;
        scene.harness.journal().until("committed").await;
        scene.running = None;
        scene.harness.journal().set("restarted");
        scene.say(json!({"reconcile": {"size": 1}})).await;
        scene.start().await;
        let status = scene.status().await;
        assert_eq!(status["size"], 1);
        assert_eq!(status["id"], "i-1");
    }

    #[tokio::test]
    async fn a_value_that_the_reconciler_has_changed_since_goes() {
        let scene = Scene::new(harness!()).await;
        scene.say(json!({"reconcile": {"phase": "New"}})).await;
        scene.say(json!({"create": {"phase": "New"}})).await;
        scene.say(json!({"reconcile": {"phase": "Old"}})).await;
        assert_eq!(scene.say(json!({"reconcile": {}})).await["phase"], Value::Null);
    }

    #[tokio::test]
    async fn a_value_stays_as_long_as_a_timer_says_it_too() {
        let scene = Scene::new(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": {"up": true}})).await;
        scene.say(json!({"timer": {"up": true}})).await;
        // No tick comes between this edit and the look, so the timer cannot have put it back.
        scene.give(json!({"reconcile": {"size": 1}})).await;
        let object = scene.objects.until("w", |object| object["status"]["size"] == 1).await;
        assert_eq!(object.unwrap()["status"]["up"], true);

        scene.say(json!({"timer": {}})).await;
        assert_eq!(scene.say(json!({"reconcile": {}})).await["up"], Value::Null);
    }
}

mod atomic_map {
    use super::*;

    const PLURAL: &str = "racks";
    handlers!();

    async fn scene(harness: Harness) -> Scene {
        let slots = json!({
            "type": "object",
            "x-kubernetes-map-type": "atomic",
            "additionalProperties": {"type": "integer"},
        });
        Scene::with_schema(harness, "Rack", json!({"slots": slots})).await
    }

    #[tokio::test]
    async fn it_shrinks_and_goes() {
        let scene = scene(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": {"slots": {"a": 1, "b": 1}}})).await;
        let status = scene.say(json!({"reconcile": {"slots": {"a": 2}}})).await;
        assert_eq!(status["slots"], json!({"a": 2}));
        assert_eq!(scene.say(json!({"reconcile": {}})).await["slots"], Value::Null);
    }

    #[tokio::test]
    async fn what_create_has_put_into_it_stays() {
        let scene = scene(harness!()).await;
        scene.say(json!({"create": {"slots": {"id": 7}}})).await;
        scene.say(json!({"reconcile": {"slots": {"a": 1}}})).await;
        let status = scene.say(json!({"reconcile": {"slots": {"b": 1}}})).await;
        assert_eq!(status["slots"], json!({"id": 7, "b": 1}));
        assert_eq!(scene.say(json!({"reconcile": {}})).await["slots"]["id"], 7);
    }

    #[tokio::test]
    async fn what_create_has_put_into_it_stays_after_a_lost_reply() {
        let scene = scene(harness!()).await;
        scene.say(json!({"create": {"slots": {"id": 7}}})).await;
        let lost_reply = Fault::cut(0).on(|request| request.uri.contains("/status")).times(1);
        let _lost_reply = scene.harness.inject_checked(lost_reply);
        scene.say(json!({"reconcile": {"slots": {"a": 1}}})).await;
        let status = scene.say(json!({"reconcile": {"slots": {"b": 1}}})).await;
        assert_eq!(status["slots"], json!({"id": 7, "b": 1}));
    }

    #[tokio::test]
    async fn a_map_that_others_have_filled_is_not_taken_for_one() {
        let scene = scene(harness!()).await;
        scene.say(json!({"create": {}, "reconcile": {"guests": {}}})).await;
        scene.write_as_another_controller(json!({"guests": {"theirs": 1}})).await;
        assert_eq!(scene.say(json!({"reconcile": {}})).await["guests"], json!({"theirs": 1}));
    }
}

mod waiting_enums {
    use super::*;

    #[derive(Serialize, Deserialize)]
    enum External {
        Disk { size: u32 },
        Bucket { name: String },
    }

    #[derive(Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Internal {
        Disk { size: u32 },
        Bucket { name: String },
    }

    #[derive(Serialize, Deserialize)]
    struct Status {
        external: External,
        internal: Internal,
    }

    #[on::update("test.example.com", "v1", "widgets", field = "spec.a")]
    async fn a(object: &DynamicObject) -> Result<Status> {
        Ok(serde_json::from_value(script(&object.data["spec"], "a"))?)
    }

    #[on::update("test.example.com", "v1", "widgets", field = "spec.b")]
    async fn b(object: &DynamicObject) -> Result<Status> {
        Ok(serde_json::from_value(script(&object.data["spec"], "b"))?)
    }

    fn disk() -> Value {
        json!({"external": {"Disk": {"size": 1}}, "internal": {"type": "Disk", "size": 1}})
    }

    fn bucket(name: &str) -> Value {
        json!({"external": {"Bucket": {"name": name}}, "internal": {"type": "Bucket", "name": name}})
    }

    /// Has `handler` return `result`, and waits until that is in the record.
    async fn return_unstored(scene: &Scene, handler: &str, result: Value) {
        scene.give(json!({handler: result})).await;
        let key = format!("{handler}/update/spec.{handler}");
        let is_recorded = |object: &Value| record(object)["results"][&key] == result;
        scene.objects.until("w", is_recorded).await.unwrap();
    }

    #[tokio::test]
    async fn the_newer_variant_wins_after_a_restart() {
        let mut scene = Scene::new(harness!()).await;
        let refusal = scene.harness.inject_checked(refuse_status(503));
        return_unstored(&scene, "b", disk()).await;
        return_unstored(&scene, "a", bucket("new")).await;
        scene.running = None;
        drop(refusal);
        scene.start().await;
        assert_eq!(scene.status().await, bucket("new"));
    }

    #[tokio::test]
    async fn the_newer_variant_wins_if_its_handler_was_also_the_first_to_wait() {
        let scene = Scene::new(harness!()).await;
        let refusal = scene.harness.inject_checked(refuse_status(503));
        return_unstored(&scene, "a", bucket("old")).await;
        return_unstored(&scene, "b", disk()).await;
        return_unstored(&scene, "a", bucket("new")).await;
        drop(refusal);
        scene.harness.advance(Duration::from_secs(400)).await.unwrap();
        assert_eq!(scene.status().await, bucket("new"));
    }
}

mod invalid_sibling {
    use super::*;

    const PLURAL: &str = "sockets";
    handlers!();

    #[tokio::test]
    async fn the_valid_id_is_stored_once_the_function_succeeds_again() {
        let properties = json!({"id": {"type": "string"}, "port": {"type": "integer"}});
        let net = json!({"type": "object", "properties": properties});
        let scene = Scene::with_schema(harness!(), "Socket", json!({"net": net})).await;
        scene.say(json!({"create": {}})).await;
        let status = scene.say(json!({"update": {"net": {"id": "i-1", "port": "http"}}})).await;
        assert_eq!(status["net"], Value::Null);
        let status = scene.say(json!({"update": {"size": 1}})).await;
        assert_eq!(status["net"], json!({"id": "i-1"}));
        assert_eq!(condition(&json!({"status": status}), "Ready")["status"], "True");
    }
}
