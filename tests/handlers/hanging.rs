//! A call that hangs holds up neither other objects nor, for ever, its own object's deletion.

use futures::channel::oneshot;
use operator_runtime::__private::Observer;
use operator_tests::*;

const DEFAULT_WORKERS: usize = 32;
const MINUTE: Duration = Duration::from_secs(60);

/// An operator whose clock moves while a call runs. `Harness::advance` waits for running calls
/// before it moves the clock, and these calls never end.
struct Clocked {
    observer: Arc<Observer>,
    _stop: oneshot::Sender<()>,
}

impl Clocked {
    fn start(harness: &Harness) -> Self {
        let observer = Arc::<Observer>::default();
        let observed = observer.add_operator();
        let operator = harness.operator();
        let kubeconfig = harness.user().kubeconfig();
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                tokio::select! {
                    ended = observed.run(operator, kubeconfig, std::future::pending()) => {
                        ended.unwrap();
                    }
                    _ = stopped => {}
                }
            });
        });
        Self { observer, _stop: stop }
    }

    fn advance(&self, by: Duration) {
        self.observer.advance(by);
    }
}

/// Notes when a call ends, also if the call is cancelled.
struct NoteEnd(Journal);

impl Drop for NoteEnd {
    fn drop(&mut self) {
        self.0.note("ended");
    }
}

/// Hangs until the test sets the flag `go`, and ignores `Stop` but for a note.
async fn hang(journal: Journal, stop: Stop) {
    let _end = NoteEnd(journal.clone());
    journal.note("hanging");
    tokio::select! {
        () = journal.until_set("go") => return,
        () = stop.wait() => journal.note("told to stop"),
    }
    journal.until_set("go").await;
}

#[on::create]
async fn provision(widget: &Widget, journal: Journal, stop: Stop) -> Value {
    if widget.spec.mode.is_empty() {
        hang(journal, stop).await;
    }
    json!({"id": "i-1"})
}

#[on::create(labels = "patient", timeout = "1h")]
async fn restore(_widget: &Widget, journal: Journal, stop: Stop) {
    hang(journal, stop).await;
}

#[on::reconcile(labels = "served")]
async fn serve(_widget: &Widget, journal: Journal, stop: Stop) {
    hang(journal, stop).await;
}

#[on::delete]
async fn deprovision(_widget: &Widget, journal: Journal) {
    journal.note("delete");
}

#[tokio::test]
async fn calls_that_hang_give_up_their_workers_and_their_results_still_count() {
    let harness = harness!();
    let journal = harness.journal();
    let operator = Clocked::start(&harness);
    harness.create_many(DEFAULT_WORKERS).await;
    journal.until_count("hanging", DEFAULT_WORKERS).await;
    harness.create("healthy", json!({"spec": {"mode": "quick"}})).await;
    operator.advance(Duration::from_secs(31));
    harness.until_recorded("healthy", "provision/create").await;
    assert_eq!(journal.count("ended"), 0);

    journal.set("go");
    for number in 0..DEFAULT_WORKERS {
        let name = format!("w{number}");
        harness.widgets().until(&name, |widget| widget["status"]["id"] == "i-1").await.unwrap();
    }
    assert_eq!(journal.count("hanging"), DEFAULT_WORKERS);
}

/// Creates a Widget that hangs a call, deletes it, and lets nine minutes pass.
async fn delete_while_it_hangs(harness: &Harness, widget: Value) -> Clocked {
    let operator = Clocked::start(harness);
    harness.create("w", widget).await;
    harness.journal().until("hanging").await;
    // The ten minutes count from the deletion, and not from the start of the call.
    operator.advance(20 * MINUTE);
    harness.widgets().delete("w").await.unwrap();
    harness.journal().until("told to stop").await;
    operator.advance(9 * MINUTE);
    assert_still_hangs(harness, "witness").await;
    operator
}

/// Has another Widget handled, which gives the operator the time to act on its clock.
async fn assert_still_hangs(harness: &Harness, witness: &str) {
    harness.create(witness, json!({"spec": {"mode": "quick"}})).await;
    harness.until_recorded(witness, "provision/create").await;
    assert_eq!(harness.journal().lines(), ["hanging", "told to stop"]);
}

async fn is_cancelled_ten_minutes_after_the_deletion(widget: Value, handler: &str) {
    let harness = harness!();
    let operator = delete_while_it_hangs(&harness, widget).await;
    operator.advance(2 * MINUTE);
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(harness.journal().lines(), ["hanging", "told to stop", "ended", "delete"]);
    let event = harness.until_event("HandlerCancelled").await;
    assert_eq!(event["type"], "Warning");
    assert_says!(event["message"], handler);
}

#[tokio::test]
async fn a_create_handler_is_cancelled_ten_minutes_after_the_deletion() {
    is_cancelled_ten_minutes_after_the_deletion(json!({}), "provision").await;
}

#[tokio::test]
async fn a_reconciler_is_cancelled_ten_minutes_after_the_deletion() {
    let widget = json!({"metadata": {"labels": {"served": ""}}, "spec": {"mode": "quick"}});
    is_cancelled_ten_minutes_after_the_deletion(widget, "serve").await;
}

#[tokio::test]
async fn a_handler_with_a_timeout_is_not_cancelled_by_the_deletion() {
    let harness = harness!();
    let widget = json!({"metadata": {"labels": {"patient": ""}}, "spec": {"mode": "quick"}});
    let operator = delete_while_it_hangs(&harness, widget).await;
    operator.advance(2 * MINUTE);
    assert_still_hangs(&harness, "later-witness").await;
    harness.journal().set("go");
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(harness.journal().count("delete"), 1);
}
