//! Worker processes, each behind a proxy of its own, and what can happen to them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use durable::admin::{Action, Operator};
use durable::dev::Cluster;
use durable::{Engine, Status};
use fastrand::Rng;
use support::bank::{LEASE, Mischief, transfer};
use support::process::WorkerProcess;
use support::proxy::Proxy;
use support::soon;
use support::worker::Settings;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::load::{Bank, persist};
use crate::WORKER;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    FreezeInStep,
    FreezeInTx,
    /// The network stops carrying requests, closes nothing, and then delivers them late.
    SilenceInStep,
    CutAfterCommit,
    EndBackends,
    CrashPostgres,
    Step(Mischief),
    /// A step hangs until an operator interrupts it.
    Hang,
}

pub const FAULTS: [Fault; 12] = [
    Fault::Kill,
    Fault::FreezeInStep,
    Fault::FreezeInTx,
    Fault::SilenceInStep,
    Fault::CutAfterCommit,
    Fault::EndBackends,
    Fault::CrashPostgres,
    Fault::Step(Mischief::Panic),
    Fault::Step(Mischief::Abort),
    Fault::Step(Mischief::Commit),
    Fault::Step(Mischief::Rollback),
    Fault::Hang,
];

const PAST_THE_LEASE: Duration = LEASE.saturating_add(Duration::from_millis(1200));

pub enum Server {
    Own(Arc<Cluster>),
    Given,
}

impl Server {
    async fn crash(&self, downtime: Duration) {
        match (self, std::env::var_os("DURABLE_TEST_CRASH")) {
            (Self::Own(cluster), _) => cluster.crash(downtime).await.unwrap(),
            (Self::Given, Some(command)) => {
                assert!(tokio::process::Command::new("sh").arg("-c").arg(command).status().await.unwrap().success());
            }
            (Self::Given, None) => {}
        }
    }
}

struct Machine {
    process: Mutex<WorkerProcess>,
    link: Proxy,
    settings: Settings,
}

impl Machine {
    fn signal(&self, name: &str) {
        let mut process = self.process.lock().unwrap();
        if process.exit_status().is_none() {
            process.signal(name);
        }
    }

    async fn keep_running(self: Arc<Self>) {
        loop {
            sleep(Duration::from_millis(200)).await;
            let mut process = self.process.lock().unwrap();
            if process.exit_status().is_some() {
                *process = WorkerProcess::spawn(WORKER, &self.link.url(), &self.settings);
            }
        }
    }
}

pub struct Fleet<'b> {
    server: Server,
    bank: &'b Bank,
    machines: Vec<Arc<Machine>>,
    _supervisors: JoinSet<()>,
    /// The ends of the faults that last a while.
    healing: JoinSet<()>,
}

impl<'b> Fleet<'b> {
    /// Every other worker parks at each wait, and the first has a pool of two.
    pub async fn new(server: Server, bank: &'b Bank, size: usize) -> Self {
        let (url, mut machines, mut supervisors) = (bank.world.url(), Vec::new(), JoinSet::new());
        for n in 0..size {
            let (pool, waiting_in_memory) = (if n == 0 { 2 } else { 8 }, n % 2 * 100);
            let settings =
                Settings { lease: LEASE, pool, waiting_in_memory, outside: Some(url.into()), concurrency: 16 };
            let link = Proxy::to(url).await;
            let process = Mutex::new(WorkerProcess::spawn(WORKER, &link.url(), &settings));
            machines.push(Arc::new(Machine { process, link, settings }));
            supervisors.spawn(machines[n].clone().keep_running());
        }
        Self { server, bank, machines, _supervisors: supervisors, healing: JoinSet::new() }
    }

    pub fn signal(&self, worker: usize, name: &str) {
        self.machines[worker].signal(name);
    }

    pub fn replies_lost(&self) -> usize {
        self.machines.iter().map(|machine| machine.link.replies_lost()).sum()
    }

    /// Starts a transfer that lingers in this step, and returns its id and its worker once it does.
    pub async fn catch(&self, mischief: Mischief, step: &str) -> (String, usize) {
        loop {
            let order = self.bank.order(Some(mischief), &mut Rng::with_seed(0));
            self.bank.submit(&order, true, Duration::ZERO).await;
            let sql = "SELECT process FROM executions WHERE run = $1 AND step = $2";
            let find = || sqlx::query_scalar(sql).bind(&order.id).bind(step).fetch_one(&self.bank.world.pool);
            let id: i32 = persist(|| async { Ok(find().await?) }).await;
            if let Some(worker) =
                self.machines.iter().position(|it| it.process.lock().unwrap().id() == id.cast_unsigned())
            {
                return (order.id, worker);
            }
        }
    }

    fn heal_later(&mut self, worker: usize, heal: fn(&Machine)) {
        let machine = self.machines[worker].clone();
        self.healing.spawn(async move {
            sleep(PAST_THE_LEASE).await;
            heal(&machine);
        });
    }

    pub async fn inflict(&mut self, fault: Fault, random: &mut Rng) {
        let anyone = random.usize(..self.machines.len());
        match fault {
            Fault::Kill => self.signal(anyone, "KILL"),
            Fault::FreezeInStep | Fault::FreezeInTx => {
                let (_, worker) = match fault {
                    Fault::FreezeInStep => self.catch(Mischief::LingerInStep, "screen").await,
                    _ => self.catch(Mischief::LingerInTx, "debit").await,
                };
                self.signal(worker, "STOP");
                self.heal_later(worker, |machine| machine.signal("CONT"));
            }
            Fault::SilenceInStep => {
                let (_, worker) = self.catch(Mischief::LingerInStep, "screen").await;
                self.machines[worker].link.set_silent(true);
                self.heal_later(worker, |machine| machine.link.set_silent(false));
            }
            Fault::CutAfterCommit => self.machines.iter().for_each(|machine| machine.link.lose_reply_to("COMMIT\0")),
            Fault::EndBackends => {
                let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                           WHERE datname = current_database() AND pid <> pg_backend_pid() AND pid % 2 = $1";
                let half = random.i32(0..2);
                persist(|| async { Ok(sqlx::query(sql).bind(half).execute(&self.bank.world.pool).await?) }).await;
            }
            Fault::CrashPostgres => self.server.crash(Duration::from_millis(random.u64(0..2000))).await,
            Fault::Step(mischief) => {
                self.bank.submit(&self.bank.order(Some(mischief), random), true, Duration::ZERO).await
            }
            Fault::Hang => {
                let order = self.bank.order(random.choice([Mischief::HangInStep, Mischief::HangInTx]), random);
                self.bank.submit(&order, true, Duration::ZERO).await;
                self.healing.spawn(interrupt_until_finished(self.bank.client.clone(), order.id));
            }
        }
    }

    /// Waits until the faults have ended, and all runs have finished or none has for half a minute.
    pub async fn until_quiet(&mut self) {
        while soon(self.healing.join_next()).await.is_some() {}
        let sql = "SELECT count(*) FROM durable.workflows WHERE finished_at IS NULL";
        let (mut last, mut since) = (0, Instant::now());
        while since.elapsed() < Duration::from_secs(30) {
            match persist(|| async { Ok(sqlx::query_scalar::<_, i64>(sql).fetch_one(&self.bank.world.pool).await?) })
                .await
            {
                0 => return,
                left if left != last => (last, since) = (left, Instant::now()),
                _ => {}
            }
            sleep(Duration::from_millis(200)).await;
        }
    }
}

/// Most of the interruptions are refused, since the run is then in no step that has taken long.
async fn interrupt_until_finished(client: Engine, id: String) {
    while !transfer::handle(&client, &id).status().await.is_ok_and(|status| status == Status::Completed) {
        let _ = client.admin().act(&id, &Action::interrupt(), &Operator::new("chaos")).await;
        sleep(Duration::from_millis(500)).await;
    }
}
