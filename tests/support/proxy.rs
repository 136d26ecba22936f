//! A loopback proxy in front of the test's database, which delays, loses and refuses what it is told to.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, PgPool};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub struct Proxy {
    options: PgConnectOptions,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    traps: Mutex<Vec<Trap>>,
    cuts: AtomicUsize,
    failing: Mutex<Option<Failing>>,
    failures: AtomicUsize,
    inspection: OnceLock<&'static str>,
    /// A setting's name and value, as they stand in a startup message.
    login_setting: OnceLock<String>,
    connections: AtomicUsize,
    recording: Mutex<Option<Recording>>,
    down: watch::Sender<bool>,
    silent: watch::Sender<bool>,
}

#[derive(Default)]
struct Recording {
    requests: Vec<Vec<u8>>,
    /// The text of each statement that the server was told to execute.
    statements: Vec<String>,
}

/// A statement that fails every time.
#[derive(Clone, Debug)]
pub struct Failing {
    /// How its text begins, after any white space.
    pub statement: String,
    /// What its request must hold too, such as one of its arguments. It may be empty.
    pub holding: &'static str,
    /// The server's error, or `None` if the connection is closed instead.
    pub sqlstate: Option<&'static str>,
}

impl Failing {
    /// What the server is sent in place of the request, so that it answers with the error itself.
    fn spoil(&self, request: &[u8]) -> Option<Vec<u8>> {
        let raise = format!("DO $$ BEGIN RAISE 'injected' USING ERRCODE = '{}'; END $$\0", self.sqlstate?);
        let message = |kind: u8, body: &[&[u8]]| {
            let body = body.concat();
            [&[kind], &(body.len() as u32 + 4).to_be_bytes()[..], &body].concat()
        };
        Some(match request {
            // A COMMIT that fails ends its transaction.
            [b'Q', ..] if self.statement == "COMMIT" => message(b'Q', &[b"ROLLBACK;", raise.as_bytes()]),
            [b'Q', ..] => message(b'Q', &[raise.as_bytes()]),
            // After an error, the server skips the rest of the request.
            _ => {
                let parse = message(b'P', &[b"\0", raise.as_bytes(), &[0; 2]]);
                [&parse[..], &message(b'B', &[&[0; 8]]), &message(b'E', &[&[0; 5]]), request].concat()
            }
        })
    }
}

/// What happens to the next request that holds some text.
#[derive(Clone)]
pub struct Trap {
    text: String,
    fault: Fault,
    sprung: watch::Sender<bool>,
    released: watch::Sender<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    HoldRequest,
    HoldReply,
    LoseReply,
}

async fn until(flag: &watch::Sender<bool>, value: bool) {
    let _ = flag.subscribe().wait_for(|flag| *flag == value).await;
}

impl Trap {
    pub async fn sprung(&self) {
        crate::soon(until(&self.sprung, true)).await;
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    async fn hold(&self) {
        self.sprung.send_replace(true);
        until(&self.released, true).await;
    }
}

impl Proxy {
    pub async fn to(url: &str) -> Self {
        let direct: PgConnectOptions = url.parse().unwrap();
        let server = (direct.get_host().to_owned(), direct.get_port());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let options = direct.host("127.0.0.1").port(listener.local_addr().unwrap().port()).ssl_mode(PgSslMode::Disable);
        let (shared, mut task) = (Arc::new(Shared::default()), JoinSet::new());
        let for_task = shared.clone();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(client, server.clone(), for_task.clone()));
            }
        });
        Self { options, shared, _task: task }
    }

    pub fn pool(&self) -> PgPool {
        PgPoolOptions::new().connect_lazy_with(self.options.clone())
    }

    pub fn url(&self) -> String {
        self.options.to_url_lossy().into()
    }

    /// Runs this on each connection whenever a transaction has ended, where a pooler would give it to another client.
    /// As there, an unnamed prepared statement does not survive.
    pub fn inspect_between_transactions(&self, sql: &'static str) {
        self.shared.inspection.set(sql).unwrap();
    }

    pub fn port(&self) -> u16 {
        self.options.get_port()
    }

    /// Gives every connection this setting, by which the server can tell that it came through this proxy.
    pub fn log_in_with(&self, setting: &str, value: i32) {
        self.shared.login_setting.set(format!("{setting}\0{value}\0")).unwrap();
    }

    /// How many connections have been asked for.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    /// Keeps the requests from now on, and forgets any before.
    pub fn record(&self) {
        self.shared.recording.lock().unwrap().replace(Recording::default());
    }

    fn recorded<T>(&self, read: impl FnOnce(&Recording) -> T) -> T {
        read(self.shared.recording.lock().unwrap().as_ref().expect("`record` has not been called"))
    }

    /// How often a statement that holds this text has been executed since `record`, whenever it was prepared.
    pub fn executions_of(&self, text: &str) -> usize {
        self.recorded(|recording| recording.statements.iter().filter(|sql| sql.contains(text)).count())
    }

    /// The text of each statement that has been executed since `record`.
    pub fn statements(&self) -> Vec<String> {
        self.recorded(|recording| recording.statements.clone())
    }

    /// Makes a statement fail from now on or, with `None`, ends that. Returns how often the previous one has failed.
    pub fn fail(&self, failing: Option<Failing>) -> usize {
        *self.shared.failing.lock().unwrap() = failing;
        self.shared.failures.swap(0, SeqCst)
    }

    /// How many of the recorded requests hold these bytes. A prepared statement's text is sent only once on each
    /// connection, so statements are counted with [`executions_of`](Self::executions_of).
    pub fn requests_with(&self, bytes: impl AsRef<[u8]>) -> usize {
        self.recorded(|recording| recording.requests.iter().filter(|request| holds(request, bytes.as_ref())).count())
    }

    /// How many of them are just these bytes.
    pub fn requests_of(&self, bytes: &[u8]) -> usize {
        self.recorded(|recording| recording.requests.iter().filter(|request| *request == bytes).count())
    }

    fn trap(&self, text: &str, fault: Fault) -> Trap {
        let trap = Trap { text: text.into(), fault, sprung: Default::default(), released: Default::default() };
        self.shared.traps.lock().unwrap().push(trap.clone());
        trap
    }

    /// The request is carried out, and its connection cut instead of answered.
    pub fn lose_reply_to(&self, text: &str) {
        self.trap(text, Fault::LoseReply);
    }

    pub fn hold_request(&self, text: &str) -> Trap {
        self.trap(text, Fault::HoldRequest)
    }

    pub fn hold_reply_to(&self, text: &str) -> Trap {
        self.trap(text, Fault::HoldReply)
    }

    /// While it is silent, every request waits and nothing is closed.
    pub fn set_silent(&self, silent: bool) {
        self.shared.silent.send_replace(silent);
    }

    pub fn replies_lost(&self) -> usize {
        self.shared.cuts.load(SeqCst)
    }

    /// While it is down, every connection is closed.
    pub fn set_down(&self, down: bool) {
        self.shared.down.send_replace(down);
    }
}

fn holds(request: &[u8], bytes: &[u8]) -> bool {
    request.windows(bytes.len()).any(|part| part == bytes)
}

/// What one client has prepared and bound, followed from the start of its connection.
#[derive(Default)]
struct Session {
    /// The start of a message whose end has not arrived.
    unread: Vec<u8>,
    has_started: bool,
    /// By name, the text of each prepared statement and of each portal.
    prepared: HashMap<String, String>,
    portals: HashMap<String, String>,
}

impl Session {
    /// Takes the client's next bytes, and returns the text of each statement that they execute.
    fn executed_by(&mut self, bytes: &[u8]) -> Vec<String> {
        self.unread.extend(bytes);
        let mut executed = Vec::new();
        while let Some((kind, body)) = self.next_message() {
            let mut strings = body.split(|byte| *byte == 0).map(|string| String::from_utf8_lossy(string).into_owned());
            let mut next = || strings.next().unwrap_or_default();
            match kind {
                Some(b'Q') => executed.push(next()),
                Some(b'P') => drop(self.prepared.insert(next(), next())),
                Some(b'B') => drop(self.portals.insert(next(), self.prepared[&next()].clone())),
                Some(b'E') => executed.push(self.portals[&next()].clone()),
                _ => {}
            }
        }
        executed
    }

    /// A message is its kind, a length that counts itself, and a body. The startup message has no kind.
    fn next_message(&mut self) -> Option<(Option<u8>, Vec<u8>)> {
        let at = usize::from(self.has_started);
        let end = at + u32::from_be_bytes(*self.unread.get(at..)?.first_chunk()?) as usize;
        let message = (self.has_started.then_some(self.unread[0]), self.unread.get(at + 4..end)?.to_vec());
        self.unread.drain(..end);
        self.has_started = true;
        Some(message)
    }
}

async fn relay(mut client: TcpStream, server: (String, u16), shared: Arc<Shared>) -> std::io::Result<()> {
    shared.connections.fetch_add(1, SeqCst);
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut reply, mut on_reply) = (vec![0; 1 << 16], vec![0; 1 << 16], None);
    let mut session = Session::default();
    if let Some(setting) = shared.login_setting.get() {
        let mut startup = vec![0; client.read_u32().await? as usize - 4];
        client.read_exact(&mut startup).await?;
        startup.splice(4..4, setting.bytes());
        server.write_all(&[&(startup.len() as u32 + 4).to_be_bytes()[..], &startup].concat()).await?;
        session.has_started = true;
    }
    loop {
        tokio::select! {
            biased;
            () = until(&shared.down, true) => return Ok(()),
            read = client.read(&mut request) => {
                let request @ [_, ..] = &request[..read?] else { return Ok(()) };
                until(&shared.silent, false).await;
                let matches = |trap: &mut Trap| holds(request, trap.text.as_bytes());
                let is_whole = session.unread.is_empty();
                let executed = session.executed_by(request);
                let failing = shared.failing.lock().unwrap().clone().filter(|it| {
                    let is_executed = executed.iter().any(|sql| sql.trim_start().starts_with(&it.statement));
                    is_whole && is_executed && (it.holding.is_empty() || holds(request, it.holding.as_bytes()))
                });
                if let Some(failing) = failing {
                    shared.failures.fetch_add(1, SeqCst);
                    let Some(spoiled) = failing.spoil(request) else { return Ok(()) };
                    server.write_all(&spoiled).await?;
                    continue;
                }
                if let Some(recording) = shared.recording.lock().unwrap().as_mut() {
                    recording.requests.push(request.to_vec());
                    recording.statements.extend(executed);
                }
                let trap = shared.traps.lock().unwrap().extract_if(.., matches).next();
                match trap {
                    Some(trap) if trap.fault == Fault::HoldRequest => trap.hold().await,
                    trap => on_reply = trap.or(on_reply),
                }
                server.write_all(request).await?;
            }
            read = server.read(&mut reply) => {
                let reply @ [_, ..] = &reply[..read?] else { return Ok(()) };
                if let Some(trap) = on_reply.take() {
                    if trap.fault == Fault::LoseReply {
                        shared.cuts.fetch_add(1, SeqCst);
                        return Ok(());
                    }
                    trap.hold().await;
                }
                if let Some(sql) = shared.inspection.get().filter(|_| ends_a_statement(reply)) {
                    inspect(&mut server, sql).await?;
                }
                client.write_all(reply).await?;
            }
        }
    }
}

/// The server's message that it is ready, and in no transaction.
const IDLE: &[u8] = b"Z\0\0\0\x05I";

/// The server's message that it has prepared a statement.
const PREPARED: &[u8] = b"1\0\0\0\x04";

/// sqlx has nothing more on its way when it waits for a statement to be prepared, or to complete.
fn ends_a_statement(reply: &[u8]) -> bool {
    let Some(before) = reply.strip_suffix(IDLE) else { return false };
    let last = before.rsplit(|byte| *byte == 0).nth(1).unwrap_or_default();
    reply.starts_with(PREPARED) || last.ends_with(b"COMMIT") || last.windows(7).any(|part| part == b"SELECT ")
}

async fn inspect(server: &mut TcpStream, sql: &str) -> std::io::Result<()> {
    let length = (sql.len() as u32 + 5).to_be_bytes();
    server.write_all(&[b"Q", &length[..], sql.as_bytes(), b"\0"].concat()).await?;
    let mut reply = Vec::new();
    while !reply.ends_with(IDLE) && server.read_buf(&mut reply).await? > 0 {}
    Ok(())
}
