//! The engine's thread. Requests join and leave between decode steps.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use tokio::sync::mpsc::UnboundedSender;

use super::answer::{Answer, Piece};
use super::compile::compile;
use crate::commands::process::end_if_weights_changed;
use crate::error::{Error, Result};
use crate::plan::{Flow, Halt, RequestId, StageOutput, StageSink};
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::engine::{Engine, Output};
use crate::ports::iree::precompile::Precompiler;
use crate::ports::iree::runtime::Target;
use crate::ports::iree::{Model, Prepared};
use crate::report::tell;
use crate::tensor::Tensor;

/// Dropping the other end cancels the request.
pub type Reply = UnboundedSender<Result<Piece>>;

/// A place in the queue, given back when dropped.
pub struct Ticket(Arc<AtomicUsize>);

pub struct Job {
    pub prepared: Prepared,
    pub answer: Answer,
    pub reply: Reply,
    pub ticket: Ticket,
}

pub struct Queue {
    jobs: mpsc::Sender<Job>,
    model: Arc<Model>,
    precompiler: Precompiler,
    waiting: Arc<AtomicUsize>,
    active: Arc<AtomicUsize>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Queue {
    /// Free slots count as room, so that a burst is not refused while the engine is idle.
    pub fn ticket(&self, limit: usize, slots: usize) -> Option<Ticket> {
        let (ahead, ticket) = (self.waiting.fetch_add(1, Ordering::SeqCst), Ticket(self.waiting.clone()));
        (ahead + self.active() < limit + slots).then_some(ticket)
    }

    /// The job keeps its ticket while it compiles, so the queue's limit bounds these threads too.
    pub fn submit(&self, job: Job) -> Result<()> {
        let (jobs, model, precompiler) = (self.jobs.clone(), self.model.clone(), self.precompiler.clone());
        let work = move || match compile(&precompiler, &model, &job.prepared, || !job.reply.is_closed()) {
            Ok(()) => drop(jobs.send(job)),
            Err(error) => drop(job.reply.send(Err(error))),
        };
        let started = std::thread::Builder::new().spawn(work);
        started.map(drop).map_err(|cause| Error::Environment(format!("cannot start a thread: {cause}.")))
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Ordering::SeqCst)
    }

    pub fn active(&self) -> usize {
        self.active.load(Ordering::SeqCst)
    }
}

/// Takes no tensor, and stops a prefill between stages once the closure says that it is cancelled.
pub struct Unwatched<'a>(pub &'a dyn Fn() -> bool);

impl StageSink for Unwatched<'_> {
    fn stage(&mut self, _: StageOutput<'_>) -> Flow<Option<Tensor>> {
        Ok(None)
    }

    fn wants(&mut self, _: RequestId) -> Flow<bool> {
        if (self.0)() { Err(Halt::Stopped) } else { Ok(false) }
    }
}

struct Client {
    answer: Answer,
    reply: Reply,
}

/// The requests in the engine. It hands each its logits, if it needs them, and takes its choice.
#[derive(Default)]
struct Clients {
    by_request: HashMap<RequestId, Client>,
    /// A prefill is one request's alone, so it can be stopped between stages.
    in_prefill: bool,
}

impl StageSink for Clients {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        if let Some(client) = self.by_request.get_mut(&output.id.request) {
            client.answer.see(&output);
        }
        Ok(None)
    }

    fn token(&mut self, request: RequestId, token: u32) -> Flow<u32> {
        Ok(self.by_request.get(&request).and_then(|client| client.answer.choose()).unwrap_or(token))
    }

    fn wants(&mut self, request: RequestId) -> Flow<bool> {
        match self.by_request.get(&request) {
            Some(client) if self.in_prefill && client.reply.is_closed() => Err(Halt::Stopped),
            client => Ok(client.is_some_and(|client| client.answer.needs_logits())),
        }
    }
}

pub fn failure(halt: Halt) -> Error {
    match halt {
        Halt::Failed(error) => error,
        Halt::Stopped => Error::Input("the request was cancelled.".into()),
    }
}

/// The buckets that a passing run has covered, and the command that would cover this server's.
type Verified = Option<(BTreeSet<String>, String)>;

struct Worker<'m> {
    engine: Engine<'m>,
    clients: Clients,
    next_request: RequestId,
    active: Arc<AtomicUsize>,
    verified: Verified,
}

/// The thread ends when the queue has been dropped and every request is answered.
pub fn start(
    model: Arc<Model>,
    target: Target,
    shape: CacheShape,
    verified: Verified,
) -> Result<(Queue, JoinHandle<()>)> {
    let ((jobs, arrivals), (report_start, started)) = (mpsc::channel(), mpsc::channel());
    let active = Arc::<AtomicUsize>::default();
    let (engines_model, engines_count) = (model.clone(), active.clone());
    let thread = std::thread::spawn(move || {
        let (model, active) = (engines_model, engines_count);
        match Engine::new(&model, target, shape, Box::new(|title| tell(format!("compiling {title}")))) {
            Err(error) => drop(report_start.send(Err(error))),
            Ok(engine) => {
                let mut worker =
                    Worker { engine, clients: Clients::default(), next_request: 0, active, verified };
                worker.warn_of(vec![shape.bucket()]);
                let _ = report_start.send(Ok(worker.engine.precompiler()));
                worker.work(&arrivals);
            }
        }
    });
    let precompiler =
        started.recv().unwrap_or_else(|_| Err(Error::Environment("the engine did not start.".into())))?;
    Ok((Queue { jobs, model, precompiler, waiting: Arc::default(), active }, thread))
}

/// Even after a panic, so that a drain does not wait for requests that nobody will answer.
impl Drop for Worker<'_> {
    fn drop(&mut self) {
        self.active.store(0, Ordering::SeqCst);
    }
}

impl Worker<'_> {
    fn work(&mut self, arrivals: &mpsc::Receiver<Job>) {
        let mut waiting = VecDeque::new();
        loop {
            if waiting.is_empty() && self.clients.by_request.is_empty() {
                let Ok(job) = arrivals.recv() else { return };
                waiting.push_back(job);
            }
            waiting.extend(arrivals.try_iter());
            waiting.retain(|job: &Job| !job.reply.is_closed());
            for (request, _) in self.clients.by_request.extract_if(|_, client| client.reply.is_closed()) {
                let _ = self.engine.cancel(request, &mut Unwatched(&|| false));
            }
            // One prefill between steps, so that a burst of prompts does not stall every stream.
            if let Some(job) = self.engine.has_free_slot().then(|| waiting.pop_front()).flatten() {
                self.admit(job);
            }
            self.active.store(self.engine.active(), Ordering::SeqCst);
            match self.engine.step(&mut self.clients) {
                Ok(outputs) => outputs.into_iter().for_each(|output| self.deliver(output)),
                Err(halt) => {
                    let error = failure(halt);
                    self.engine.reset();
                    self.active.store(0, Ordering::SeqCst);
                    for (_, client) in self.clients.by_request.drain() {
                        let _ = client.reply.send(Err(error.clone()));
                    }
                }
            }
        }
    }

    fn admit(&mut self, Job { prepared, answer, reply, ticket }: Job) {
        self.active.store(self.engine.active() + 1, Ordering::SeqCst);
        drop(ticket);
        self.warn_of(prepared.buckets(self.engine.shape));
        self.next_request += 1;
        self.clients.by_request.insert(self.next_request, Client { answer, reply });
        self.clients.in_prefill = true;
        let admitted = self.engine.admit(self.next_request, &prepared, &mut self.clients);
        self.clients.in_prefill = false;
        match admitted {
            Ok(output) => self.deliver(output),
            Err(halt) => {
                if let Some(client) = self.clients.by_request.remove(&self.next_request) {
                    let _ = client.reply.send(Err(failure(halt)));
                }
            }
        }
    }

    fn deliver(&mut self, Output { request, token, finish }: Output) {
        end_if_weights_changed();
        let Some(client) = self.clients.by_request.get_mut(&request) else { return };
        let piece = client.answer.push(&self.engine.model.prompter, token, finish.is_some());
        let has_ended = piece.ending.is_some();
        if has_ended {
            let _ = self.engine.cancel(request, &mut Unwatched(&|| false));
        }
        // Before the reply, so that a client that has its answer sees its slot free.
        self.active.store(self.engine.active(), Ordering::SeqCst);
        let _ = client.reply.send(Ok(piece));
        if has_ended {
            self.clients.by_request.remove(&request);
        }
    }

    /// Once for each bucket.
    fn warn_of(&mut self, buckets: Vec<String>) {
        let Some((known, command)) = &mut self.verified else { return };
        for bucket in buckets.into_iter().filter(|bucket| known.insert(bucket.clone())) {
            tell(format!(
                "warning: no passing run has covered the bucket {bucket}. Check it with `{command}`, and a request of that size."
            ));
        }
    }
}
