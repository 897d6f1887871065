//! A peripheral as a BMAHS device.

mod control;
mod events;
mod failure;
mod hello;
mod history;
mod read;
mod state;
mod survey;
mod trouble;
mod watch;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bmahs_device::{Context, Device, Events, Host, Notifier, async_trait};
use bmahs_protocol::{Call, Failure, Fields, Hello, Outcome, common};
use bmahs_source::{Hosted, LocalDevice, Plan, Trouble};
use parking_lot::Mutex;
use tokio::{sync::broadcast, time::Instant};

pub use state::{Route, State, Unsaved, standard_kind, tidy_name};
pub use survey::read_labels;

use bmahs_ble_decode::{Address, Decoded, Field, Selector};

use crate::{
    central::{Central, Connection, LinkOptions, Sent},
    clock::Time,
    history::Past,
    point::Point,
    profile::Profiles,
    radio::{Error, Handle, Properties, Sighting},
    record::Sort,
    store::SharedStore,
};
use state::Update;

/// An answer must be on its way before the caller gives up.
const MARGIN: Duration = Duration::from_millis(250);
/// Updates that a `watch` may fall behind by.
const UPDATES: usize = 32;

pub struct Peripheral {
    address: Address,
    central: Arc<Central>,
    shared: Arc<Shared>,
    state: Mutex<State>,
    host: OnceLock<Weak<Host>>,
    updates: broadcast::Sender<Update>,
    notifier: Notifier,
    created: Instant,
    /// Which link the points were last read from.
    surveyed: Mutex<Option<Instant>>,
    /// Characteristics that stalled a link, and when.
    withheld: Mutex<HashMap<Selector, Instant>>,
}

/// What all the peripherals of a radio have in common.
pub struct Shared {
    pub profiles: Mutex<Arc<Profiles>>,
    pub store: SharedStore,
    pub past: Option<Past>,
}

/// A characteristic of the present link that gives readings.
struct Channel {
    selector: Selector,
    handle: Handle,
    properties: Properties,
    layout: Layout,
}

enum Layout {
    Profile(Vec<Field>),
    Point(Point),
}

impl Shared {
    pub fn profiles(&self) -> Arc<Profiles> {
        self.profiles.lock().clone()
    }
}

impl Peripheral {
    pub fn new(state: State, central: Arc<Central>, shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self {
            address: state.record.address,
            central,
            shared,
            state: Mutex::new(state),
            host: OnceLock::new(),
            updates: broadcast::Sender::new(UPDATES),
            notifier: Notifier::default(),
            created: Instant::now(),
            surveyed: Mutex::default(),
            withheld: Mutex::default(),
        })
    }

    /// The host follows every change of the hello from now on.
    pub fn host(self: &Arc<Self>) -> Hosted {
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

    /// The names of its own operations, without those that every device has.
    pub fn actions(&self) -> Vec<String> {
        self.hello().operations.iter().map(|it| it.name.clone()).filter(|name| !common::contains(name)).collect()
    }

    pub fn route(&self) -> Route {
        self.state.lock().route()
    }

    pub fn with_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = action(&mut state);
        let redescribed = std::mem::take(&mut state.redescribed);
        drop(state);
        if redescribed && let Some(host) = self.host.get().and_then(Weak::upgrade) {
            host.refresh();
        }
        result
    }

    pub fn hear(&self, sighting: &Sighting) {
        let update = self.with_state(|state| state.hear(sighting, &self.shared.profiles(), Time::now()));
        if update.changed && update.may_repeat {
            self.central.expect_repeat();
        }
        self.publish(&update);
    }

    /// Looks at an earlier sighting for a profile that it now matches. If that or anything else has `changed` how
    /// it decodes, it is decoded again, since the system may not report it twice.
    pub fn reconsider(&self, sighting: &Sighting, changed: bool) {
        let matched = self.with_state(|state| state.reconsider(&sighting.advertisement, &self.shared.profiles()));
        if changed || matched {
            self.hear(sighting);
        }
    }

    /// Connects to learn its GATT table.
    pub async fn survey(&self) -> Result<(), Error> {
        let mut connection = self.central.open(self.address, LinkOptions::reading()).await?;
        match self.survey_link(&mut connection).await {
            Err(error) => self.survey_link(&mut connection.again_after(error).await?).await,
            done => done,
        }
    }

    /// Every new link is surveyed, since the firmware may have changed since the last.
    async fn survey_link(&self, connection: &mut Connection) -> Result<(), Error> {
        if *self.surveyed.lock() != Some(connection.linked_at()) {
            let points = survey::survey(connection).await?;
            let known = self.state.lock().record.description.points.clone().unwrap_or_default();
            if survey::is_incomplete(connection.table(), &known) {
                return Err(Error::Lost);
            }
            let services = connection.table().services.iter().map(|service| service.uuid);
            self.with_state(|state| state.learn_table(services, points, &self.shared.profiles()));
            *self.surveyed.lock() = Some(connection.linked_at());
        }
        Ok(())
    }

    async fn channels(&self, connection: &mut Connection) -> Result<Vec<Channel>, Error> {
        self.survey_link(connection).await?;
        let state = self.state.lock();
        let sources = state.profile.iter().flat_map(|profile| &profile.sources);
        let sources = sources.map(|source| (source.characteristic, Layout::Profile(source.fields.clone())));
        let points = state.points().map(|point| (point.selector, Layout::Point(point.clone())));
        let locate = |(selector, layout)| {
            let found = connection.table().find(&selector)?;
            Ok(Channel { selector, handle: found.handle, properties: found.properties, layout })
        };
        sources.chain(points).map(locate).collect()
    }

    /// Decodes a value that was heard `at`, and remembers what it says.
    fn take(&self, channel: &Channel, value: &[u8], at: Time) -> Result<Update, Error> {
        let decoded = match &channel.layout {
            Layout::Profile(fields) => Decoded::from_fields(fields, value),
            Layout::Point(point) => point.decode(value),
        };
        let decoded = decoded.map_err(|error| {
            Error::Unexpected(format!("{} gave a value that cannot be used: {error}", channel.selector))
        })?;
        Ok(self.learn_at(channel.sort(), decoded, at))
    }

    fn learn(&self, sort: Sort, decoded: Decoded) -> Update {
        self.learn_at(sort, decoded, Time::now())
    }

    fn learn_at(&self, sort: Sort, decoded: Decoded, at: Time) -> Update {
        let update = self.with_state(|state| state.learn(sort, decoded, at, Time::now()));
        self.publish(&update);
        update
    }

    async fn perform(&self, call: &Call, context: &Context, sent: &Sent) -> Outcome {
        let profile = self.state.lock().profile.clone();
        match call.action() {
            hello::READ => {
                let max_age = call.optional::<f64>("max_age")?;
                self.read(max_age.map(|age| Duration::try_from_secs_f64(age).unwrap_or(Duration::MAX)), sent).await
            }
            hello::WATCH => {
                let duration = Duration::from_secs_f64(call.optional("seconds")?.unwrap_or(watch::USUAL.into()));
                self.watch(duration, call.optional("count")?, context.deadline - MARGIN * 2).await
            }
            history::NAME => self.history(call).await,
            hello::MANUAL => Ok(Fields::from_iter([("text".into(), hello::manual(&self.state.lock()).into())])),
            action => match profile.as_deref().and_then(|profile| Some((profile, profile.command(action)?))) {
                Some((profile, command)) => self.command(command, profile.is_draft(), call, context, sent).await,
                None => self.write_point(call, context, sent).await,
            },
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
        sent.within(context.deadline - MARGIN, &context, self.perform(&call, &context, &sent)).await?
    }

    async fn listen(&self) {
        self.attend().await;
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
        names.extend(state.given_name().map(str::to_owned));
        names
    }

    fn readings(&self) -> Vec<String> {
        let state = self.state.lock();
        let mut names: Vec<String> = state.record.facts.of(Sort::Reading).map(|(name, _)| name.into()).collect();
        for field in state.profile.iter().flat_map(|profile| profile.reading_fields()) {
            names.push(field.name.to_string());
        }
        for point in state.points().filter(|point| !point.about) {
            names.extend(point.readings().into_iter().map(|(name, _)| name));
        }
        names
    }

    fn trouble(&self) -> Option<Trouble> {
        self.find_trouble()
    }
}

impl Channel {
    fn name(&self) -> String {
        let first = match &self.layout {
            Layout::Profile(fields) => fields.first().map(|field| field.name.to_string()),
            Layout::Point(point) => point.readings().into_iter().next().map(|(name, _)| name),
        };
        first.unwrap_or_else(|| self.selector.to_string())
    }

    fn sort(&self) -> Sort {
        if matches!(&self.layout, Layout::Point(point) if point.about) { Sort::About } else { Sort::Reading }
    }

    fn is_understood(&self) -> bool {
        !matches!(&self.layout, Layout::Point(point) if !point.is_understood())
    }
}
