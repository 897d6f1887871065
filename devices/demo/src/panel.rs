use std::{convert::Infallible, sync::Arc};

use bmahs_device::{Arg, Call, Context, Device, Failure, Frame, Hello, Operation, Outcome, async_trait, fields};
use embedded_graphics::{
    mono_font::{MonoTextStyle, iso_8859_1::FONT_10X20},
    pixelcolor::Rgb888,
    prelude::*,
    primitives::{PrimitiveStyle, Rectangle, RoundedRectangle},
    text::{Alignment, Text},
};
use image::{RgbImage, codecs::jpeg::JpegEncoder, imageops};
use parking_lot::Mutex;

use crate::{
    light::Light,
    lock::Lock,
    thermostat::{Thermostat, ThermostatState},
};

/// The font would draw a question mark for any later character.
const LAST_IN_FONT: char = 'ÿ';
const WIDTH: u16 = 480;
const HEIGHT: u16 = 240;
const LIGHT_AREA: Rectangle = tile_area(15);
const DOOR_AREA: Rectangle = tile_area(170);
const HALL_AREA: Rectangle = tile_area(325);

/// A touch screen with the other devices' state, and a message.
pub struct Panel {
    light: Arc<Light>,
    lock: Arc<Lock>,
    thermostat: Arc<Thermostat>,
    message: Mutex<String>,
    /// Most frames are like the last, so that is kept.
    last_frame: Mutex<Option<CachedFrame>>,
}

struct CachedFrame {
    contents: Contents,
    width: u16,
    jpeg: Vec<u8>,
}

/// What the screen shows.
#[derive(PartialEq)]
struct Contents {
    message: String,
    tiles: [Tile; 3],
}

#[derive(PartialEq)]
struct Tile {
    area: Rectangle,
    title: &'static str,
    value: String,
    is_lit: bool,
}

impl Panel {
    pub fn new(light: Arc<Light>, lock: Arc<Lock>, thermostat: Arc<Thermostat>) -> Self {
        Self { light, lock, thermostat, message: Mutex::new("Welcome home".into()), last_frame: Mutex::default() }
    }

    fn contents(&self) -> Contents {
        let light = self.light.state();
        let brightness = if light.on { format!("{} %", light.level) } else { "off".into() };
        let is_locked = self.lock.is_locked();
        let door = if is_locked { "locked" } else { "unlocked" };
        let ThermostatState { temperature, target } = self.thermostat.state();
        let heating = format!("{temperature:.1} °C\nset {target:.1}");
        let tiles = [
            Tile { area: LIGHT_AREA, title: "Light", value: brightness, is_lit: light.on },
            Tile { area: DOOR_AREA, title: "Door", value: door.into(), is_lit: !is_locked },
            Tile { area: HALL_AREA, title: "Hall", value: heating, is_lit: target > temperature },
        ];
        Contents { message: self.message.lock().clone(), tiles }
    }

    fn touch(&self, call: &Call) -> Outcome {
        let point = Point::new(call.get("x")?, call.get("y")?);
        let swipe_end_y: Option<i32> = call.optional("y2")?;
        let touched = match swipe_end_y {
            None if LIGHT_AREA.contains(point) => {
                self.light.switch(!self.light.state().on);
                "light"
            }
            // Unlocking needs a person's approval, which a tap must not get around.
            None if DOOR_AREA.contains(point) => {
                self.lock.lock();
                "door"
            }
            Some(end_y) if HALL_AREA.contains(point) => {
                let degrees = (point.y - end_y).signum();
                self.thermostat.set(self.thermostat.state().target + f64::from(degrees));
                "hall"
            }
            _ => "nothing",
        };
        Ok(fields! { "touched": touched })
    }
}

const fn tile_area(left: i32) -> Rectangle {
    Rectangle::new(Point::new(left, 80), Size::new(140, 140))
}

fn draw(contents: &Contents) -> RgbImage {
    let mut canvas = Canvas(RgbImage::from_pixel(WIDTH.into(), HEIGHT.into(), [16, 20, 28].into()));
    canvas.write(&contents.message, Point::new(240, 44));
    for Tile { area, title, value, is_lit } in &contents.tiles {
        let colour = if *is_lit { Rgb888::new(196, 120, 16) } else { Rgb888::new(44, 54, 72) };
        let shape = RoundedRectangle::with_equal_corners(*area, Size::new(12, 12));
        let Ok(()) = shape.into_styled(PrimitiveStyle::with_fill(colour)).draw(&mut canvas);
        canvas.write(&format!("{title}\n\n{value}"), Point::new(area.top_left.x + 70, 125));
    }
    canvas.0
}

#[async_trait]
impl Device for Panel {
    fn hello(&self) -> Hello {
        let message = Arg::string("message", "The line at the top of the screen.");
        let operation = |name, description| {
            Operation::new(name, description).result("The message on the screen.").returns(message.clone())
        };
        Hello::new("demo-panel", "panel", "Hall panel", "A touch screen for the light, the door and the heating.")
            .constraint("Tap Light to switch it and Door to lock it; swipe up or down on Hall for the heating.")
            .model("Demo P1")
            .screen(WIDTH, HEIGHT)
            .touch()
            .operations([
                operation("show", "Shows a message, cut to 46 characters.").arg(message.clone().example("Back at six")),
                operation("status", "Reads the message.").read_only(),
            ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if matches!(call.action(), "tap" | "swipe") {
            return self.touch(&call);
        }
        let mut message = self.message.lock();
        if call.action() == "show" {
            let wanted: String = call.get::<String>("message")?.chars().filter(|c| !c.is_control()).take(46).collect();
            if let Some(missing) = wanted.chars().find(|c| *c > LAST_IN_FONT) {
                return Err(Failure::bad_arg(format!("The panel cannot draw {missing:?}. It has only Latin-1.")));
            }
            *message = wanted;
        }
        Ok(fields! { "message": *message })
    }

    fn frame(&self, max_width: u16) -> Option<Frame> {
        let width = max_width.min(WIDTH);
        let height = (u32::from(HEIGHT) * u32::from(width) / u32::from(WIDTH)) as u16;
        let contents = self.contents();
        let mut last_frame = self.last_frame.lock();
        if let Some(last) = &*last_frame
            && last.contents == contents
            && last.width == width
        {
            return Some(Frame { width, height, jpeg: last.jpeg.clone() });
        }
        let mut picture = draw(&contents);
        if width < WIDTH {
            picture = imageops::thumbnail(&picture, width.into(), height.into());
        }
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, 85).encode_image(&picture).ok()?;
        *last_frame = Some(CachedFrame { contents, width, jpeg: jpeg.clone() });
        Some(Frame { width, height, jpeg })
    }
}

struct Canvas(RgbImage);

impl Canvas {
    fn write(&mut self, text: &str, centre: Point) {
        let style = MonoTextStyle::new(&FONT_10X20, Rgb888::WHITE);
        let Ok(_) = Text::with_alignment(text, centre, style, Alignment::Center).draw(self);
    }
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        self.0.dimensions().into()
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(&mut self, pixels: I) -> Result<(), Infallible> {
        for Pixel(at, colour) in pixels {
            if let Some(pixel) = self.0.get_pixel_mut_checked(at.x as u32, at.y as u32) {
                pixel.0 = [colour.r(), colour.g(), colour.b()];
            }
        }
        Ok(())
    }
}
