import java.io.*;
import java.nio.charset.StandardCharsets;
import java.text.*;
import java.time.*;
import java.util.*;
import java.util.regex.*;

/** Answers questions, one a line. Words are separated by commas and written in Base64. */
public class Oracle {
    public static void main(String[] arguments) throws IOException {
        var in = new BufferedReader(new InputStreamReader(System.in));
        var out = new PrintWriter(new BufferedOutputStream(System.out));
        out.println(Runtime.version().feature());
        for (String line; (line = in.readLine()) != null; ) {
            var words = new ArrayList<String>();
            for (String word : line.split(",", -1)) {
                words.add(new String(Base64.getDecoder().decode(word), StandardCharsets.UTF_8));
            }
            var answers = new ArrayList<Object>();
            try {
                for (String value : words.subList(3, words.size())) {
                    answers.add(answer(words.get(0), words.get(1), words.get(2), value));
                }
                out.println(json(answers));
            } catch (RuntimeException rejected) {
                out.println("null");
            }
        }
        out.flush();
    }

    static Object answer(String kind, String pattern, String option, String value) {
        switch (kind) {
            case "regex":
                return match(Pattern.compile(pattern).matcher(value), option);
            case "format":
                return dates(pattern, option).format(new Date(Long.parseLong(value)));
            case "parse":
                var position = new ParsePosition(0);
                Date date = dates(pattern, option).parse(value, position);
                return date == null || position.getIndex() < value.length() ? null : date.getTime();
            default:
                return LocalDateTime.parse(value).atZone(ZoneId.of(option)).toInstant().toEpochMilli();
        }
    }

    static List<Object> match(Matcher matcher, String replacement) {
        var groups = new ArrayList<Object>();
        boolean whole = matcher.matches(), found = matcher.reset().find();
        for (int group = 0; group <= matcher.groupCount(); group++) {
            groups.add(found ? matcher.group(group) : null);
        }
        return List.of(found, whole, matcher.replaceAll(replacement), groups);
    }

    static SimpleDateFormat dates(String pattern, String zone) {
        String id = zone.matches("[+-].*") ? "GMT" + zone : zone;
        var calendar = new GregorianCalendar(TimeZone.getTimeZone(id), Locale.US);
        calendar.setGregorianChange(new Date(Long.MIN_VALUE));
        calendar.setLenient(false);
        var format = new SimpleDateFormat(pattern, Locale.US);
        format.setCalendar(calendar);
        return format;
    }

    static String json(Object value) {
        if (value instanceof List<?> list) {
            return list.stream().map(Oracle::json).toList().toString();
        }
        if (!(value instanceof String text)) {
            return String.valueOf(value);
        }
        var quoted = new StringBuilder("\"");
        for (char c : text.toCharArray()) {
            quoted.append("\\u").append(Integer.toHexString(0x10000 | c), 1, 5);
        }
        return quoted.append('"').toString();
    }
}
