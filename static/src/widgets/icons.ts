/** The entry of `prebuilt/icons.css`, since Vite builds a style sheet only for a script. */
import "./icons.css";
