//! The device `notify`, by which a rule or a model tells the operator something.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bmahs_device::{Context, Device, Events, Notifier, async_trait};
use bmahs_gateway::{failures, text};
use bmahs_protocol::{Arg, Call, Code, Event, Failure, Hello, Operation, Outcome, fields};
use bmahs_source::{ContextExt, Hosted, Listing, LocalDevice, Plan, Priority, Provider, Roster};
use parking_lot::Mutex;
use reqwest::{Client, header::CONTENT_TYPE};
use tokio::time::Instant;

use crate::config::http::NotifyUrl;

pub const ID: &str = "notify";
const SEND: &str = "send";
/// This is the device's summary while it has no URL.
pub const WITHOUT_URL: &str = "A message reaches only the console and the history, since no notify_url is set.";
const WITH_URL: &str = "Reaches the user wherever they are.";
/// ntfy turns a longer text than 4,096 bytes into an attachment.
const MAX_TEXT_BYTES: usize = 2000;
/// Each client and each rule has a limit of its own, so that a chatty one does not silence an alarm.
const MAX_MESSAGES_OF_A_SENDER: usize = 10;
const MAX_MESSAGES: usize = 60;
const RATE_WINDOW: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const POST_TIMEOUT: Duration = Duration::from_secs(20);

/// Puts the device on a gateway's list.
pub struct NotifyProvider {
    pub url: Option<NotifyUrl>,
    /// Without a URL the device is left out of lists, except in a demo. It can always be called.
    pub is_demo: bool,
}

struct Notify {
    url: Option<NotifyUrl>,
    /// This is made for the first message, because the system's root certificates are slow to load.
    client: OnceLock<Client>,
    /// This has the time and the sender of each recent message.
    sent: Mutex<VecDeque<(Instant, String)>>,
    notifier: Notifier,
}

impl Provider for NotifyProvider {
    fn start(&self, roster: Arc<dyn Roster>) {
        let is_listed = self.url.is_some() || self.is_demo;
        let only: &[&str] = if is_listed { &[SEND] } else { &[] };
        let listing = Listing { source: "gateway", priority: Priority::Chosen, only: Some(only), ..Listing::default() };
        let device = Notify {
            url: self.url.clone(),
            client: OnceLock::new(),
            sent: Mutex::default(),
            notifier: Notifier::default(),
        };
        roster.add(Hosted::new(Arc::new(device)), listing);
    }
}

#[async_trait]
impl Device for Notify {
    fn hello(&self) -> Hello {
        let summary = if self.url.is_some() { WITH_URL } else { WITHOUT_URL };
        let send = Operation::new(SEND, "Sends the user a message.").arg(Arg::string("text", ""));
        let limit = format!("{MAX_MESSAGES_OF_A_SENDER} messages a minute at most.");
        let mut hello = Hello::new(ID, "notifier", "Notify", summary).operations([send]).constraint(limit);
        // The usual note says that anyone on the LAN can use a device, and this one is not on the LAN.
        hello.security.notes.clear();
        hello
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        let text = clean(&call.get::<String>("text")?)?;
        context.may_send()?;
        self.count_message(&context.owner)?;
        let mut message = fields! { "text": text, "from": context.owner };
        if let Some(actor) = &context.scope().actor {
            message.extend(fields! { "token_name": actor.token_name, "calls_itself": actor.client_name });
            message.retain(|_, value| !value.is_null());
        }
        self.notifier.send(Event::new("message", message));
        let Some(url) = &self.url else { return Ok(fields! { "posted": false, "note": WITHOUT_URL }) };
        match context.cancel.run_until_cancelled(self.post(url, text)).await {
            Some(posted) => posted.map(|()| fields! { "posted": true }),
            None => Err(unanswered()),
        }
    }

    fn events(&self) -> Option<Events> {
        Some(self.notifier.events())
    }
}

#[async_trait]
impl LocalDevice for Notify {
    /// Refuses a text that could never be sent, so that no rule is added with it.
    async fn plan(&self, call: &Call, _: &Context) -> Result<Plan, Failure> {
        if call.action() == SEND {
            clean(&call.get::<String>("text")?)?;
        }
        Ok(Plan::default())
    }
}

impl Notify {
    fn count_message(&self, sender: &str) -> Result<(), Failure> {
        let mut sent = self.sent.lock();
        sent.retain(|(time, _)| time.elapsed() < RATE_WINDOW);
        let of_sender = sent.iter().filter(|(_, earlier)| earlier == sender).count();
        if of_sender >= MAX_MESSAGES_OF_A_SENDER || sent.len() >= MAX_MESSAGES {
            let message = format!(
                "Not sent: the limit is {MAX_MESSAGES_OF_A_SENDER} messages a minute from one sender, and {MAX_MESSAGES} from all."
            );
            return Err(failures::own("rate-limit", message).retryable(true));
        }
        sent.push_back((Instant::now(), sender.to_owned()));
        Ok(())
    }

    /// The text is the whole body, and no header comes from it. No error quotes the URL or the server, which may echo it.
    async fn post(&self, url: &NotifyUrl, text: String) -> Result<(), Failure> {
        let request = self.client(url)?.post(url.expose().clone()).header(CONTENT_TYPE, "text/plain; charset=utf-8");
        match request.body(text).send().await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => {
                let message = format!("The server at notify_url refused the message with {}.", response.status());
                Err(failures::own("refused", message))
            }
            Err(error) if error.is_connect() => Err(failures::unreachable(
                "the server at notify_url cannot be reached, or its certificate is not trusted",
            )),
            Err(_) => Err(unanswered()),
        }
    }

    fn client(&self, url: &NotifyUrl) -> Result<&Client, Failure> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds anywhere with only a C compiler"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A message goes once, and to this URL alone.
        let mut builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .pool_max_idle_per_host(0)
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(POST_TIMEOUT);
        if url.expose().scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|_| failures::unreachable("this system has no root certificates"))?;
        Ok(self.client.get_or_init(|| client))
    }
}

/// Returns the text with its lines, and without whatever could act on a screen.
fn clean(text: &str) -> Result<String, Failure> {
    let lines: Vec<_> = text.trim().lines().map(text::plain).collect();
    let text = lines.join("\n");
    if text.is_empty() || text.len() > MAX_TEXT_BYTES {
        return Err(Failure::bad_arg(format!("`text` must have from 1 to {MAX_TEXT_BYTES} bytes.")));
    }
    Ok(text)
}

fn unanswered() -> Failure {
    Failure::new(Code::OutcomeUnknown, "The server at notify_url did not answer. The message may have arrived.")
}
