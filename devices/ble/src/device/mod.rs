//! A peripheral as a BMAHS device.

mod channel;
mod control;
mod events;
mod failure;
mod hello;
mod history;
mod read;
mod report;
mod state;
mod table;
mod trouble;
mod update;
mod watch;

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bmahs_ble_decode::{Address, Decoded, Selector};
use bmahs_device::{Context, Device, Events, Host, Notifier, async_trait};
use bmahs_protocol::{Call, Failure, Hello, Outcome, fields};
use bmahs_source::{HeardBy, Hosted, LocalDevice, Plan, Trouble, ValueSink, history::HistoryAccess};
use parking_lot::Mutex;
use tokio::{
    sync::broadcast,
    time::{Instant, timeout_at},
};

use control::{ABORT_TIMEOUT, Motions};
pub(crate) use hello::{actions, device_kind};
pub use state::{PeripheralState, Route, tidy_name};
pub(crate) use state::{Unsaved, standard_kind};
pub use table::read_descriptors;
pub(crate) use update::Update;

use crate::{
    central::{Central, Sent},
    clock::Time,
    profile::Profiles,
    radio::Sighting,
    record::ValueKind,
    store::SharedStore,
};

/// A call ends this long before its deadline, so that its answer is on its way before the caller gives up.
const DEADLINE_MARGIN: Duration = Duration::from_millis(250);
/// A `watch` may fall behind by this many updates.
const UPDATE_QUEUE_LENGTH: usize = 32;

pub struct Peripheral {
    address: Address,
    central: Arc<Central>,
    resources: Arc<FleetResources>,
    state: Mutex<PeripheralState>,
    host: OnceLock<Weak<Host>>,
    /// This is set once the gateway has put it on its list.
    value_sink: Mutex<Option<Arc<dyn ValueSink>>>,
    /// Every `watch` of its advertisements subscribes to this.
    updates: broadcast::Sender<Update>,
    notifier: Notifier,
    created: Instant,
    /// This is when the link was made whose GATT table was read last, which tells that link from any other.
    table_link: Mutex<Option<Instant>>,
    /// These characteristics stalled a link when they were asked for, as protected ones do without pairing.
    withheld_at: Mutex<HashMap<Selector, Instant>>,
    motions: Mutex<Motions>,
}

/// What all peripherals share.
pub(crate) struct FleetResources {
    pub profiles: Mutex<Arc<Profiles>>,
    pub store: SharedStore,
    pub has_store: bool,
    pub history: Option<Arc<dyn HistoryAccess>>,
}

impl FleetResources {
    pub fn profiles(&self) -> Arc<Profiles> {
        self.profiles.lock().clone()
    }
}

impl Peripheral {
    pub(crate) fn new(state: PeripheralState, central: Arc<Central>, resources: Arc<FleetResources>) -> Arc<Self> {
        Arc::new(Self {
            address: state.record().address,
            central,
            resources,
            state: Mutex::new(state),
            host: OnceLock::new(),
            value_sink: Mutex::default(),
            updates: broadcast::Sender::new(UPDATE_QUEUE_LENGTH),
            notifier: Notifier::default(),
            created: Instant::now(),
            table_link: Mutex::default(),
            withheld_at: Mutex::default(),
            motions: Mutex::default(),
        })
    }

    /// Makes its host, which follows every change of the hello from now on.
    pub(crate) fn host(self: &Arc<Self>) -> Hosted {
        let hosted = Hosted::new(self.clone());
        _ = self.host.set(Arc::downgrade(&hosted.host));
        hosted
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn name(&self) -> String {
        hello::name(&self.state.lock())
    }

    /// Returns the names of its own operations, without those that every device has.
    pub fn actions(&self) -> Vec<String> {
        actions(&self.state.lock(), &self.central.guard())
    }

    pub fn route(&self) -> Route {
        self.state.lock().route()
    }

    /// Lets `look` see its state, which is locked meanwhile.
    pub fn read_state<T>(&self, look: impl FnOnce(&PeripheralState) -> T) -> T {
        look(&self.state.lock())
    }

    /// Runs `action` on its state, and then passes on its readings and its hello if they may have changed.
    pub(crate) fn with_state<T>(&self, action: impl FnOnce(&mut PeripheralState) -> T) -> T {
        let mut state = self.state.lock();
        let result = action(&mut state);
        if state.take_readings_touched()
            && let Some(sink) = &*self.value_sink.lock()
        {
            // The state stays locked, so that the reports of two threads cannot change places.
            sink.report(&report::value_report(&state));
        }
        let is_hello_outdated = state.take_hello_outdated();
        // The host asks for the hello, which takes this lock.
        drop(state);
        if is_hello_outdated && let Some(host) = self.host.get().and_then(Weak::upgrade) {
            host.refresh();
        }
        result
    }

    /// Takes in an advertisement, and tells whoever listens.
    pub(crate) fn hear(&self, sighting: &Sighting) {
        let update = self.with_state(|state| state.hear(sighting, &self.resources.profiles(), Time::now()));
        if update.may_repeat {
            self.central.expect_repeat();
        }
        self.publish(&update);
    }

    /// Looks at an earlier sighting for a profile that it now matches. If that changes how it decodes, or something
    /// else already has, the sighting is decoded again, since the system may not report it twice.
    pub(crate) fn reconsider(&self, sighting: &Sighting, decodes_differently: bool) {
        let has_new_fields =
            self.with_state(|state| state.reconsider(&sighting.advertisement, &self.resources.profiles()));
        if decodes_differently || has_new_fields {
            self.hear(sighting);
        }
    }

    /// Takes in what came over a link `at`, tells whoever listens, and returns what it said.
    fn learn(&self, kind: ValueKind, decoded: Decoded, at: Time) -> Update {
        let update = self.with_state(|state| state.learn(kind, decoded, at, Time::now()));
        self.publish(&update);
        update
    }

    async fn perform(&self, call: &Call, context: &Context, sent: &Sent) -> Outcome {
        match call.action() {
            read::NAME => {
                let max_age = call.optional::<f64>("max_age")?;
                let max_age = max_age.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
                self.read(max_age, sent).await
            }
            watch::NAME => {
                let duration =
                    Duration::from_secs_f64(call.optional("seconds")?.unwrap_or(watch::DEFAULT_SECONDS.into()));
                // It stops a margin before the call is ended, so that what it has collected is not lost.
                self.watch(duration, call.optional("count")?, context.deadline - DEADLINE_MARGIN * 2).await
            }
            history::NAME => self.history(call).await,
            hello::MANUAL => {
                let text = hello::manual(&self.state.lock());
                Ok(fields! { "text": text })
            }
            action => {
                let profile = self.state.lock().profile().cloned();
                if let Some(profile) = &profile
                    && let Some(command) = profile.command(action)
                {
                    return self.call_command(command, profile.is_draft(), call, context, sent).await;
                }
                self.write_characteristic(call, context, sent).await
            }
        }
    }
}

#[async_trait]
impl Device for Peripheral {
    fn hello(&self) -> Hello {
        hello::hello(&self.state.lock(), &self.central.guard())
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        self.state.lock().settle();
        let sent = Sent::new(&context);
        let deadline = context.deadline - DEADLINE_MARGIN;
        let mut work = pin!(self.perform(&call, &context, &sent));
        match sent.within(deadline, &context, &mut work).await {
            Ok(outcome) => outcome,
            // Such an operation has seen the cancellation too, and is stopping the peripheral.
            Err(error) if sent.is_set() && self.acts_on_abort(call.action()) => {
                timeout_at(deadline.min(Instant::now() + ABORT_TIMEOUT), work).await.map_err(|_| error)?
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn listen(&self) {
        self.listen_for_events().await;
    }

    fn events(&self) -> Option<Events> {
        Some(self.notifier.events())
    }
}

#[async_trait]
impl LocalDevice for Peripheral {
    async fn plan(&self, call: &Call, _: &Context) -> Result<Plan, Failure> {
        Ok(self.draft_plan(call.action()).unwrap_or_default())
    }

    fn other_names(&self) -> Vec<String> {
        let state = self.state.lock();
        let mut names = vec![hello::own_name(&state)];
        if let Some(given) = state.given_name() {
            names.push(given.to_owned());
        }
        names
    }

    fn readings(&self) -> Vec<String> {
        let state = self.state.lock();
        let mut names: Vec<String> = state.values().of_kind(ValueKind::Reading).map(|(name, _)| name.into()).collect();
        if let Some(profile) = state.profile() {
            names.extend(profile.reading_fields().map(|field| field.name.to_string()));
        }
        for characteristic in state.reading_characteristics() {
            if !characteristic.is_device_info {
                names.extend(characteristic.readings().into_iter().map(|(name, _)| name));
            }
        }
        names
    }

    fn report_values_to(&self, sink: Arc<dyn ValueSink>) {
        let state = self.state.lock();
        sink.report(&report::value_report(&state));
        *self.value_sink.lock() = Some(sink);
    }

    fn ends_earlier_calls(&self, action: &str) -> bool {
        self.is_stop_of_motions(action)
    }

    fn signal(&self) -> Option<i16> {
        self.central.nearby().get(self.address)?.sighting.rssi
    }

    fn heard_by(&self) -> Option<HeardBy> {
        let radio = self.central.nearby().get(self.address)?.sighting.radio;
        let label = self.central.label_of(radio)?;
        Some(HeardBy { radio: label.name, room: label.room })
    }

    fn is_transient(&self) -> bool {
        !self.resources.has_store || !self.state.lock().is_worth_a_history()
    }

    fn trouble(&self) -> Option<Trouble> {
        self.find_trouble()
    }
}
